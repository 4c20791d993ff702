# The search behind the learning rates of the quickstart.
extends: quickstart
name: quickstart-rates
notes: The same learning-rate search for both arms.
rungs: [32, 48, 64]
tuning: {rates: [0.003, 0.006, 0.012], rungs: 3}
