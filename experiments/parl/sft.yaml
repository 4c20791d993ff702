# One model learns all four roles from the teacher. Its system message tells it which it plays.
model:
  width: 64
  layers: 3
  pattern: [kda, mla, mla]
  mixers:
    kda: {heads: 2, head_dim: 16}
    mla: {heads: 2, kv_rank: 48, content_dim: 16, shared_dim: 16, value_dim: 32, rope.theta: 1000}
  mlp: {hidden: 128}
  init_std: 0.1
  tie_embeddings: true
  remat: none
  scan: false
optimizer:
  kind: muon_clip
  lr: 8e-3
  schedule: {kind: wsd, warmup_steps: 20, cooldown: 0.4}
data:
  format: chat
  tokenizer: runs/parl/tokenizer+chat
  held_out: 0.07
train: {log_every: 50, eval_tokens: 16384}
stages:
  short:  # In long rows from the start, it does not learn to copy a name.
    steps: 1000
    train: {batch_size: 10, seq_len: 176}
    data.sources: [runs/parl/teacher/short/orchestrator.jsonl, runs/parl/teacher/chain/*.jsonl]
  sft:
    steps: 3200
    train: {batch_size: 4, seq_len: 448}
    data.sources:
      - {path: runs/parl/teacher/wide/orchestrator.jsonl, weight: 11}
      - {path: runs/parl/teacher/wide/subagent.jsonl, weight: 2}
      - {path: runs/parl/teacher/wide/discard.jsonl, weight: 2}
      - {path: runs/parl/teacher/long/discard.jsonl, weight: 3}
      - {path: runs/parl/teacher/long/single.jsonl, weight: 1}
      - {path: runs/parl/teacher/chain/*.jsonl, weight: 1}
