# The ladder of "Kimi Linear" (arXiv 2510.26692, table 2), at full size.
# The paper finds that the KDA hybrid is worth about 1.16 times the compute of MLA.
#
#   kimijax plan configs/papers/kimi-linear.yaml
#   kimijax ladder configs/papers/kimi-linear.yaml --data SHARDS --cluster FILE
#
# The paper's text is not public, so compare multipliers with it, and not losses.
# Lines marked "ours" are assumptions where the paper is silent.
base:
  model:
    vocab_size: 163840  # ours: that of the released model, as are the sizes of a head
    width: 1216
    layers: 16
    mixers: {mla: {}, kda: {}}
    mlp.hidden: 8640  # ours: one dense layer, as wide as the nine experts that a token uses
    moe: {experts: 64, top_k: 8, hidden: 960}
    moe.shared: 1  # ours: as in the released model, and so is the scale
    moe.scale: 2.446
  optimizer:
    kind: muon
    schedule: wsd  # ours: the released model's. The warm-up and cooldown lengths are ours too
  train: {seq_len: 4096, eval_tokens: 16777216}  # ours: the amount that is scored
warmup: 0.01
# As in the paper, both arms use the rates that were tuned for MLA. Ours: the hybrid gets the
# baseline's FLOPs rather than its tokens.
arms:
  mla:
    model.pattern: [mla]
    model.mixers.mla.rope: {kind: rope, theta: 5e4}  # ours: Moonlight's
  kimi_linear:
    model.pattern: [kda, kda, kda, mla]
    model.last_mixer: mla  # ours: as in the released model
    model.mixers.mla.rope: null
# A name is the paper's count of active parameters without embeddings. Ours: moe.hidden is the
# multiple of 16 that brings the baseline nearest to that count, and batches are in sequences.
rungs:
  - name: 653M
    tokens: 38.8e9
    model: {width: 1216, layers: 16, moe.hidden: 960, mlp.hidden: 8640}
    model.mixers: {mla.heads: 16, kda.heads: 16}
    optimizer.lr: 2.006e-3
    train.batch_size: 336
  - name: 878M
    tokens: 59.8e9
    model: {width: 1376, layers: 18, moe.hidden: 1008, mlp.hidden: 9072}
    model.mixers: {mla.heads: 18, kda.heads: 18}
    optimizer.lr: 1.790e-3
    train.batch_size: 432
  - name: 1100M
    tokens: 85.2e9
    model: {width: 1536, layers: 20, moe.hidden: 1008, mlp.hidden: 9072}
    model.mixers: {mla.heads: 20, kda.heads: 20}
    optimizer.lr: 1.617e-3
    train.batch_size: 512
  - name: 1400M
    tokens: 102.5e9
    model: {width: 1632, layers: 22, moe.hidden: 1088, mlp.hidden: 9792}
    model.mixers: {mla.heads: 22, kda.heads: 22}
    optimizer.lr: 1.486e-3
    train.batch_size: 576
  - name: 1700M
    tokens: 128.0e9
    model: {width: 1776, layers: 24, moe.hidden: 1104, mlp.hidden: 9936}
    model.mixers: {mla.heads: 24, kda.heads: 24}
    optimizer.lr: 1.371e-3
    train.batch_size: 640
