# Does SFT on text alone teach a model to use tools on images, and what does RL on images then do?
name: zero_vision
base: ../../configs/zero_vision.yaml
arms:
  zero_vision: {}
  text_pretraining: {data.vision.share: 0}
  image_sft:
    stages.sft.freezes: []
    stages.sft.data.sources: [runs/shapes/chats-drawn.jsonl, runs/shapes/chats-sorting.jsonl]
  ptx: {stages.rl.rl.ptx.rows: 8, stages.rl.train.batch_size: 40}
seeds: 3
