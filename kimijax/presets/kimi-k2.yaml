# Kimi K2 (arXiv 2507.20534), as released: with YaRN, which pre-training did not have.
model:
  vocab_size: 163840
  width: 7168
  layers: 61
  pattern: [mla]
  mixers:
    mla:
      heads: 64
      q_rank: 1536
      rope: {kind: yarn, theta: 5e4, factor: 32, beta_fast: 1, beta_slow: 1}
  mlp: {hidden: 18432}
  moe: {experts: 384, top_k: 8, hidden: 2048, shared: 1, scale: 2.827}
  norm_eps: 1e-6
optimizer:
  kind: muon_clip
  lr: 2e-4
  schedule: {kind: wsd, warmup_steps: 500, cooldown: 0.355, floor: 0.1}
train: {steps: 231000, batch_size: 16384, seq_len: 4096}  # 15.5T tokens
