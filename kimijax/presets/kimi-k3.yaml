# Kimi K3's text model (arXiv 2607.24653). The report gives the schedule's shape, but no rate, batch
# size or length: those follow Kimi K2's.
model:
  vocab_size: 163840
  width: 7168
  layers: 93
  pattern: [kda, kda, kda, mla]
  last_mixer: mla
  mixers:
    kda: {kind: kda_k3, heads: 96}
    mla: {kind: gated_mla, heads: 96, q_rank: 1536, rope: null}
  mlp: {kind: situ_mlp, hidden: 33792}
  moe: {kind: stable_latent_moe, experts: 896, top_k: 16, hidden: 3072, latent: 3584, shared: 2}
  residual: {kind: block_attnres, block_size: 24}
optimizer:
  kind: per_head_muon_clip
  lr: 2e-4
  schedule: {kind: cosine, warmup_steps: 2310}
train: {steps: 231000, batch_size: 8192, seq_len: 8192}  # 15.5T tokens
