# Which mixer recalls what a key was bound to? kimijax ladder configs/recall.yaml
# For another task, add --set data.task=palindrome or --set data.task=stack.
base:
  extends: tiny
  model: {layers: 2, moe: null, residual: plain}
  optimizer.kind: adamw
  data.task: {kind: recall, symbols: 16, keys: 32}
  train: {batch_size: 32, seq_len: 64, eval_every: 100, eval_tokens: 16384}
arms:
  attention: {model.pattern: [gqa]}
  kda: {model.pattern: [kda]}
rungs: [{width: 64, tokens: 4e6}]
tuning: {rates: [0.001, 0.003, 0.01]}
seeds: 3
