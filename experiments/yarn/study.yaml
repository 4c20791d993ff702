# What does a YaRN stage do to loss beyond the trained length? Arms differ in their last fifth.
name: yarn
notes: Arms end at different lengths, so their final losses do not compare. Loss by position does.
base:
  extends: ../../configs/english.yaml
  model: {pattern: [mla], mixers.mla: {rope: rope, shared_dim: 16}, moe: null, residual: plain}
  optimizer: {lr: 0.008, schedule.cooldown: 0}
  train: {seq_len: 64, batch_size: 16, eval_tokens: 16384}
  stages:
    main: {steps: 4}
    last: {steps: 1, optimizer.schedule: {warmup_steps: 0, cooldown: 1}}
arms:
  none: {}
  long: &long {stages.last.train: {seq_len: 256, batch_size: 4}}
  yarn:
    <<: *long
    stages.last.model.mixers.mla.rope: {kind: yarn, factor: 16, original_length: 64}
  nope_hybrid: &hybrid {model.pattern: [kda, kda, kda, mla], model.mixers.mla.rope: null}
  nope_hybrid_long: {<<: [*hybrid, *long]}
rungs: [{width: 48, tokens: 7e5}]
seeds: 3
