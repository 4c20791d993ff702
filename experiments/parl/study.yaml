# RL from each seed's SFT model, which is also the frozen subagent. The limits are those of wide.yaml.
base:
  extends: sft.yaml
  init: ../../runs/parl/sft-{seed}
  optimizer: {lr: 1e-3, schedule: {warmup_steps: 0}}
  data.sources: runs/parl/teacher/chain/*.jsonl
  stages:
    short: false
    sft: false
    rl:
      steps: 40
      train: {batch_size: 32, seq_len: 384, log_every: 1, eval_tokens: 2048}
      rl:
        environments.search:
          kind: agent
          search: {kind: masked, path: [next, next, next], items: [3, 9]}
          critical_steps: 6
          calls: 3
          context: 560
          terse: true
          thinking: false
        correct_above: 0.999
        eval_tasks: 32
arms:
  single: {}
  discard: {stages.rl: {rl.environments.search.discard: true, train.seq_len: 544}}
  single_10: {stages.rl: {rl.environments.search.critical_steps: 10, train.seq_len: 448}}
  discard_10: {stages.rl: {rl.environments.search: {discard: true, critical_steps: 10}, train.seq_len: 1088}}
  parl: &parl
    stages.rl.rl.environments.search:
      kind: swarm
      subagents: {steps: 4, concurrency: 3, model: {path: "runs/parl/sft-{seed}", max_length: 384, slots: 32}}
    stages.rl.rl.shaping: {kind: parl, enough: 3}
  no_parallel: {<<: *parl, stages.rl.rl.shaping.parallel: 0}
  no_finish: {<<: *parl, stages.rl.rl.shaping.finish: 0}
  outcome_only: {<<: *parl, stages.rl.rl.shaping: []}
  chain:
    <<: *parl
    stages.rl.rl.environments.search.search: {path: [next, next, next, next, next], items: [1, 1], size: 512}
seeds: 3
