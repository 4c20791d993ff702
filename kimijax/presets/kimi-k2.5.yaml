# Kimi K2.5 (arXiv 2602.02276), as released: K2 with MoonViT-3D. Give it data.vision.sources.
extends: kimi-k2
model:
  mixers.mla.rope: {factor: 64, beta_fast: 32, beta_slow: 1}
  norm_eps: 1e-5
  vision: {}
train: {steps: 224000}  # 15T tokens. The batch size and the rate are K2's; K2.5's are unpublished.
