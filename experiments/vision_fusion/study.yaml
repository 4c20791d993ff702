# When should vision join? Every arm sees the same rows of text and of captions, a tenth of them captions.
name: vision_fusion
base:
  extends: vision
  data:
    sources:  # apt install linux-doc-6.1 dict-gcide
      - "/usr/share/doc/linux-doc-6.1/Documentation/[!t]*/**/*.rst.gz"
      - /usr/share/dictd/gcide.dict.dz
    vision.share: 0.1
  train: {batch_size: 20, eval_every: 100}
arms:
  early: {data.vision.start: 0}  # 10:90 throughout
  mid: {data.vision.start: 0.5}  # then 20:80
  late: {data.vision.start: 0.8}  # then 50:50
rungs: [{width: 64, tokens: 1.92e6}]
seeds: 3
