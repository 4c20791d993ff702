# Muon, the KDA hybrid and Block AttnRes, each alone and all together, against MLA with AdamW.
name: headline
base:
  extends: ../../configs/english.yaml
  model: {pattern: [mla], mixers.mla.rope: rope, residual: plain}
  optimizer.kind: adamw
arms:
  baseline: {}
  muon: &muon {optimizer.kind: muon_clip}
  kda: &kda {model.pattern: [kda, kda, kda, mla], model.mixers.mla.rope: null}
  attnres: &attnres {model.residual: {kind: block_attnres, block_size: 2}}
  all: {<<: [*muon, *kda, *attnres]}
rungs:
  - {width: 24, seeds: 3}
  - {width: 32, seeds: 3}
  - {width: 48, seeds: 3}
  - 64
  - 80
tokens_per_param: 6
tuning: {rates: [0.004, 0.008, 0.016], rungs: 3}
hold_out: true
