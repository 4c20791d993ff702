# More experts, with two of them active: sparsity 2, 8 and 32.
name: sparsity
base:
  extends: ../../configs/english.yaml
  model: {pattern: [mla], mixers.mla.rope: rope, residual: plain}
arms:
  experts_16: {model.moe.experts: 16}
  experts_4: {model.moe.experts: 4}
  experts_64: {model.moe.experts: 64}
rungs:
  - {width: 24, seeds: 2}
  - {width: 32, seeds: 2}
  - 48
tokens_per_param: 16
tuning: {rates: [0.004, 0.008, 0.016], rungs: 1}
