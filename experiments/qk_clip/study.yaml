# Without weight decay, Muon's attention logits keep growing. Does QK-Clip hold them, and at what cost?
name: qk_clip
base:
  extends: ../../configs/english.yaml
  model: {layers: 2, pattern: [mla], mixers.mla.rope: rope, moe: null, residual: plain}
  optimizer: {lr: 0.03, weight_decay: 0}
  train.log_every: 10
arms:
  muon: {optimizer.kind: muon}
  clip_100: {optimizer.threshold: 100}
  clip_30: {optimizer.threshold: 30}
rungs: [{width: 64, tokens: 1.6e6}]
seeds: 3
