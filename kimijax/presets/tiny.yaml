# Every mechanism at a size that trains in about a minute on a laptop.
model:
  width: 64
  layers: 4
  pattern: [kda, kda, kda, mla]
  mixers:
    kda: {heads: 4, head_dim: 16}
    mla: {heads: 4, kv_rank: 32, content_dim: 16, shared_dim: 8, value_dim: 16, rope: null}
    gqa: {heads: 4, head_dim: 16}
  mlp: {hidden: 192}
  moe: {experts: 8, top_k: 2, hidden: 48, shared: 1, scale: 1.41}
  residual: {kind: block_attnres, block_size: 2}
  remat: none
optimizer:
  kind: muon_clip
  lr: 6e-3
  schedule: {kind: wsd, warmup_steps: 20}
train: {steps: 300, batch_size: 8, seq_len: 128}
