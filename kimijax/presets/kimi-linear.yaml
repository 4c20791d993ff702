# Kimi-Linear-48B-A3B (arXiv 2510.26692). The warm-up and cooldown lengths are our own.
model:
  vocab_size: 163840
  width: 2304
  layers: 27
  pattern: [kda, kda, kda, mla]
  last_mixer: mla
  mixers:
    kda: {heads: 32}
    mla: {heads: 32, rope: null}
  mlp: {hidden: 9216}
  moe: {experts: 256, top_k: 8, hidden: 1024, shared: 1, scale: 2.446}
optimizer:
  kind: muon_clip
  lr: 1.1e-3
  schedule: {kind: wsd, warmup_steps: 500}
train: {steps: 170000, batch_size: 8192, seq_len: 4096}  # 5.7T tokens
