# Why does attention not learn recall? Ease its task and its start, and take KDA's convolution away.
extends: recall.yaml
arms:
  attention: {data.task.pairs: 3}
  attention_larger_init: {model.pattern: [gqa], model.init_std: 0.125, data.task.pairs: 3}
  attention_short_rows:  # the same FLOPs make over four times the problems and steps
    model.pattern: [gqa]
    data.task.pairs: 3
    train: {seq_len: 16, eval_every: 500}
  gdn: false
  kda: false
  kda_no_conv: {model.pattern: [kda], model.mixers.kda.kind: kda_no_conv}
tuning: null
rates: {attention: 0.003, attention_larger_init: 0.003, attention_short_rows: 0.001, kda_no_conv: 0.001}
seeds: 1
