# Kimi-VL-A3B (arXiv 2504.07491): Moonlight with MoonViT. Give it data.vision.sources.
extends: moonlight
model:
  mixers.mla.rope.theta: 8e5
  vision: {frames: 1, image_patches: 4096}
train: {steps: 41700}  # 1.4T tokens of joint pre-training. The batch size and rate are Moonlight's.
