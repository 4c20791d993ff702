notes: Every arm takes the post-train preset's rate, and Toggle its default settings. Nothing was tuned.
base: post-train
arms:
  none: {}
  toggle: {stages.rl.rl.shaping: toggle}
  fixed: {stages.rl.rl.shaping: {kind: toggle, period: null}}
seeds: 3
