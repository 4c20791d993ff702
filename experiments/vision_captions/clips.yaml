# Which way does the garment slide? Each clip also appears in reverse, under the other answer.
extends: vision
data.vision: {sources: fashion-mnist-clips, patches: 96}
train: {steps: 300, batch_size: 16, seq_len: 96, eval_every: 100, eval_tokens: 96000}
