# One run, to copy and edit: kimijax train configs/run.yaml
extends: tiny
model:
  width: 128
  layers: 8
  mixers:
    kda: {heads: 4, head_dim: 32}
    mla: {heads: 4, kv_rank: 64, content_dim: 32, shared_dim: 16, value_dim: 32}
  mlp: {hidden: 384}
  moe: {experts: 16, top_k: 2, hidden: 96}
optimizer:
  lr: 4e-3
  schedule: {warmup_steps: 100}
data:
  sources: [python]  # or your own files, folders and globs
  tokenizer: bpe:4096
train: {steps: 2000, batch_size: 16, seq_len: 256}
