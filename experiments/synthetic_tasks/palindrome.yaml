# Which mixer can say 31 symbols backwards? The other two tasks extend this study.
base:
  extends: tiny
  model:
    layers: 2
    mixers:
      gqa: {heads: 2, head_dim: 32}
      kda: {heads: 2, head_dim: 32}
      gdn: {heads: 2, head_dim: 32}
    mlp.hidden: 128
    moe: null
    residual: plain
    scan: false
  optimizer.kind: adamw
  data.task: {kind: palindrome, symbols: 16}
  train: {batch_size: 16, seq_len: 64, eval_every: 100, eval_tokens: 8192, checkpoint_every: 5000}
arms:
  attention: {model.pattern: [gqa]}
  gdn: {model.pattern: [gdn]}
  kda: {model.pattern: [kda]}
rungs: [{width: 64, tokens: 1e6}]
tuning: {rates: [0.003, 0.009], widen: 1}
seeds: 3
