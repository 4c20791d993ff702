# SFT, then RL, on the built-in digit sums. SFT learns to guess half of the time, and RL to stop.
model:
  width: 64
  layers: 2
  pattern: [mla, kda]
  mixers:
    kda: {heads: 2, head_dim: 16}
    mla: {heads: 4, kv_rank: 32, content_dim: 16, shared_dim: 16, value_dim: 16}
  mlp: {hidden: 96}
  moe: {experts: 4, top_k: 2, hidden: 48, shared: 1, scale: 1.41}
  init_std: 0.05
  remat: none
  scan: false
optimizer:
  kind: muon_clip
  lr: 6e-3
  schedule: {kind: wsd, warmup_steps: 20, cooldown: 0.4}
data: {sources: digit-sums, format: chat, tokenizer: bytes+chat, held_out: 0.3}
train: {batch_size: 8, seq_len: 128, eval_every: 100, eval_tokens: 16384}
stages:
  sft: {steps: 800}
  rl:
    steps: 100
    optimizer: {lr: 1e-3, schedule: {warmup_steps: 0}}
    train: {batch_size: 64, seq_len: 40, log_every: 1, eval_every: 20}
    rl:
      environments:
        sums: {kind: questions, path: digit-sums-questions, max_tokens: 16}
      updates: 2
      eval_tasks: 512
      slots: 64
