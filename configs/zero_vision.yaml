# Kimi K2.5's order: joint pre-training, SFT on text alone, then RL on images alone.
# First write the data: python configs/zero_vision.py
extends: vision
plugins: zero_vision.py
model.vision: {patch_size: 6, width: 32, layers: 1, hidden: 64, table_size: 4}
data:
  tokenizer: runs/shapes/tokenizer+chat
  held_out: 0.1
  sources: runs/shapes/text.jsonl
  vision: {sources: runs/shapes/captions.jsonl, share: 0.5, patches: 64}
train: {steps: 750, eval_every: 1000, eval_tokens: 6144}
stages:
  pretrain: {steps: 400}
  sft:
    steps: 300
    freezes: [vision, projector]  # no image reaches them, but weight decay would
    optimizer: {lr: 2e-3, schedule: {kind: wsd, warmup_steps: 20, cooldown: 0.5}}
    data: {format: chat, vision: null, sources: [runs/shapes/chats-written.jsonl, runs/shapes/chats-sorting.jsonl]}
  rl:
    steps: 50
    optimizer: {lr: 3e-4, schedule: {kind: wsd, warmup_steps: 5, cooldown: 0.5}}
    train.batch_size: 32
    rl:
      group: 4
      environments:
        drawn: {kind: questions, path: runs/shapes/tasks-drawn.jsonl, image_tools: [crop, count], max_patches: 32, max_tokens: 32}
        crop: {kind: right_crop, path: runs/shapes/tasks-drawn.jsonl, image_tools: [crop, count], share: 0, max_tokens: 32}
        written: {kind: written_pictures, path: runs/shapes/tasks-written.jsonl, share: 0, max_tokens: 32}
        sorting: {kind: questions, path: runs/shapes/tasks-sorting.jsonl, share: 0, thinking: false, max_tokens: 12}
