# Kimi K2's context extension in small: train short, cool down at 4 times the length, stretch to 16.
extends: tiny
model: {pattern: [mla], mixers.mla.rope: rope}
stages:
  main: {steps: 400}
  long:
    steps: 100
    train: {seq_len: 512, batch_size: 2}
    model.mixers.mla.rope: {kind: yarn, factor: 16, original_length: 128}
