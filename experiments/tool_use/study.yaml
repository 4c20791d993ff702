plugins: [trail.py]
base:
  extends: post-train
  data: {sources: runs/tool_use/data/chats.jsonl, tokenizer: runs/tool_use/data/tokenizer+chat}
  train.seq_len: 168
  stages:
    sft: {steps: 400}
    rl:
      steps: 40
      train: {batch_size: 32, seq_len: 168}
      rl.environments: {sums: false, trail: {kind: trail, max_tokens: 64}}
      rl.slots: 32
arms:
  rl: {}
seeds: 3
