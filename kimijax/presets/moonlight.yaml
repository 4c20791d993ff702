# Moonlight-16B-A3B (arXiv 2502.16982). Train it with Kimi's tiktoken.model as data.tokenizer.
model:
  vocab_size: 163840
  width: 2048
  layers: 27
  pattern: [mla]
  mixers:
    mla: {heads: 16, rope: {kind: rope, theta: 5e4}}
  mlp: {hidden: 11264}
  moe: {experts: 64, top_k: 6, hidden: 1408, shared: 2, scale: 2.446}
optimizer:
  kind: muon
  lr: 4.2e-4
  schedule: {kind: cosine, warmup_steps: 2000}
train: {steps: 170000, batch_size: 4096, seq_len: 8192}  # 5.7T tokens
