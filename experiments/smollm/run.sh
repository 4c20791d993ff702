#!/usr/bin/env bash
# Import SmolLM2, and take it through a few steps of SFT and RL on 400 sums. It resumes.
set -euo pipefail
out=runs/smollm
[[ -d $out/imported ]] || kimijax import HuggingFaceTB/SmolLM2-135M-Instruct --out $out/imported

each_sum() { for a in {0..19}; do for b in {0..19}; do printf "$1\n" "What is $a + $b?" $((a + b)); done; done; }
each_sum '{"messages": [{"role": "user", "content": "%s"}, {"role": "assistant", "content": "%s"}]}' > $out/chats.jsonl
each_sum '{"prompt": "%s", "answer": "%s"}' > $out/questions.jsonl

cat > $out/post.yaml <<YAML
extends: imported/config.yaml
data: {sources: $out/chats.jsonl, format: chat, held_out: 0.1}
optimizer.schedule: {warmup_steps: 0, cooldown: 0}
train: {batch_size: 8, seq_len: 48, eval_tokens: 384, log_every: 1}
stages:
  sft: {steps: 6}
  rl:
    steps: 4
    optimizer.lr: 5e-6
    rl:
      environments:
        sums: {kind: questions, path: $out/questions.jsonl, max_tokens: 6}
      group: 4
      updates: 2
      eval_tasks: 32
      slots: 16
YAML
kimijax train $out/post.yaml --out $out/post
mkdir -p "$(dirname "$0")/results"
cp $out/post/metrics.jsonl "$(dirname "$0")/results"
