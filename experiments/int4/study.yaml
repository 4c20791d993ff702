# Two arms that share their first stage, and cool down with and without rounding. run.py scores them.
name: int4
base:
  extends: ../../configs/english.yaml
  model:
    layers: 3
    pattern: [mla]
    mixers.mla.rope: rope
    residual: plain
    dense_layers: 0
    moe: {hidden: 64, shared: 0}  # so that every feed-forward weight is rounded
  optimizer.schedule.cooldown: 0
  train.eval_tokens: 262144
  stages:
    main: {steps: 800}
    cooldown: {steps: 200, optimizer.schedule: {warmup_steps: 0, cooldown: 1}}
arms:
  full: {}
  qat: {stages.cooldown.model.moe.quantize: int4}
rungs:
  - {width: 64, tokens: 1536000}
seeds: 3
