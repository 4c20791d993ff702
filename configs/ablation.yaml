# Which part of the Kimi recipe earns the gain? See what it costs: kimijax plan configs/ablation.yaml
base:
  extends: tiny
  model.pattern: [mla]
  model.mixers.mla.rope: rope
  model.residual: plain
  optimizer.kind: adamw
changes:
  kda: {model.pattern: [kda, kda, kda, mla], model.mixers.mla.rope: null}
  attnres: {model.residual.kind: block_attnres}
  muon: {optimizer.kind: muon_clip}
rungs: [32, 48, 64, 96, 128]
tokens_per_param: 20
seeds: 3
tuning: {rates: [0.003, 0.006, 0.012]}
hold_out: true
