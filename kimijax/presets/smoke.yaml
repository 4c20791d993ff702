# The smallest study that runs the whole path. It checks an installation; its verdict means nothing.
notes: A smoke test. The models are far too small, and trained far too briefly, to compare.
base:
  model:
    width: 32
    layers: 2
    pattern: [mla]
    mixers:
      kda: {heads: 2, head_dim: 16}
      mla: {heads: 2, kv_rank: 16, content_dim: 16, shared_dim: 8, value_dim: 16}
    mlp: {hidden: 64}
    remat: none
  optimizer: {kind: adamw, lr: 3e-3}
  train: {batch_size: 8, seq_len: 64, eval_tokens: 16384}
arms:
  mla_adamw: {}
  kimi:
    model.pattern: [kda, mla]
    model.residual: {kind: block_attnres, block_size: 2}
    optimizer.kind: muon_clip
rungs:
  - {width: 16, tokens: 8192}
  - {width: 24, tokens: 16384}
  - {width: 32, tokens: 32768}
