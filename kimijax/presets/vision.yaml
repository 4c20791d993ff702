# A small model learns to caption Fashion-MNIST's garments, on canvases of varying size.
model:
  width: 64
  layers: 2
  pattern: [mla]
  mixers:
    mla: {heads: 2, kv_rank: 32, content_dim: 16, shared_dim: 16, value_dim: 32}
  mlp: {hidden: 128}
  vision: {patch_size: 7, width: 64, layers: 2, heads: 2, hidden: 192, table_size: 6}
  init_std: 0.05
  remat: none
  scan: false
optimizer:
  kind: muon_clip
  lr: 4e-3
  schedule: {kind: wsd, warmup_steps: 20, cooldown: 0.5}
data:
  tokenizer: bytes+chat
  vision: {sources: fashion-mnist, share: 1, patches: 128}
train: {steps: 1000, batch_size: 16, seq_len: 96, eval_every: 250, eval_tokens: 49152}
