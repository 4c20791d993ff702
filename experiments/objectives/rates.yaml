notes: Both objectives at the same three rates, each with its default settings.
base:
  extends: post-train
  # On its own samples, the first step of either objective goes the same way. Eight steps part them.
  stages.rl: {steps: 48, rl.updates: 8, train.eval_every: 1000}
arms:
  token_clip: {}
  mirror_descent: {stages.rl.rl.loss: mirror_descent}
grid:
  stages.rl.optimizer.lr: [0.001, 0.003, 0.009]
seeds: 3
