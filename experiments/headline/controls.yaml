# Why does AttnRes lose here, and why does the KDA hybrid win by so much?
base:
  extends: ../../configs/english.yaml
  model: {pattern: [mla], mixers.mla.rope: rope, residual: plain}
  model.norm_eps: 1e-12  # so that a mean and a sum of the same sources are the same to a norm
  optimizer: {kind: adamw, lr: 0.006}
arms:
  baseline: {}
  attnres: {model.residual: block_attnres}
  attnres_frozen:  # with queries held at zero, it must be the baseline
    model.residual: block_attnres
    stages.only: {steps: 1, freezes: residual}
  kda_no_conv:
    model.pattern: [kda, kda, kda, mla]
    model.mixers: {kda.kind: kda_no_conv, mla.rope: null}
rungs: [32]
tokens_per_param: 6
seeds: 2
