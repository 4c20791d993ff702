# Two identical arms with different seeds: whatever separates them is noise.
name: aa
notes: An A/A study. Both arms are the quickstart's baseline, so the true multiplier is 1.
base:
  extends: tiny
  model: {pattern: [mla], mixers.mla.rope: rope, residual: plain, scan: false}
  optimizer: {kind: adamw, lr: 0.005}
  train: {eval_tokens: 131072, eval_every: 100000}
arms:
  a: {}
  b: {seed_offset: 100}
rungs: [32, 48, 64]
tokens_per_param: 4
seeds: 2
