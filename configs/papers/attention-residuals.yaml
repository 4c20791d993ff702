# The ladder of "Attention Residuals" (arXiv 2603.15031, table 2), at full size, without its mHC arm.
# The paper finds that Block AttnRes is worth about 1.25 times the compute of plain residuals.
#
#   kimijax plan configs/papers/attention-residuals.yaml
#   kimijax ladder configs/papers/attention-residuals.yaml --data SHARDS --cluster FILE
#
# The paper's text is not public, so compare multipliers with it, and not losses.
# Lines marked "ours" are assumptions where the paper is silent.
base:
  # The paper names the Kimi Linear architecture. Ours: the vocabulary, the sizes of a head and the
  # numbers of experts are those of the released model, as is the optimizer.
  extends: kimi-linear
  optimizer.schedule: {kind: cosine, floor: 0.1}  # ours: the floor, and the warm-up
  train: {seq_len: 8192, eval_tokens: 16777216}  # ours: the amount that is scored
warmup: 0.01
# As in the paper, all arms use the rates that were tuned for the baseline. Ours: they get its
# FLOPs rather than its tokens.
arms:
  baseline: {}
  block: {model.residual: {kind: block_attnres, block_size: 4}}  # ours: 6 to 9 blocks for "about 8"
  full: {model.residual: full_attnres}
# A name is the paper's count of active parameters without embeddings; these models are up to 2%
# smaller. Ours: the paper's d_ff is read as the width of an expert, the one dense layer is nine
# times as wide, and batches are in sequences.
rungs:
  - name: 194M
    tokens: 38.7e9
    model: {width: 896, layers: 12, moe.hidden: 400, mlp.hidden: 3600}
    model.mixers: {mla.heads: 12, kda.heads: 12}
    optimizer.lr: 2.99e-3
    train.batch_size: 192
  - name: 241M
    tokens: 45.4e9
    model: {width: 960, layers: 13, moe.hidden: 432, mlp.hidden: 3888}
    model.mixers: {mla.heads: 13, kda.heads: 13}
    optimizer.lr: 2.80e-3
    train.batch_size: 256
  - name: 296M
    tokens: 62.1e9
    model: {width: 1024, layers: 14, moe.hidden: 464, mlp.hidden: 4176}
    model.mixers: {mla.heads: 14, kda.heads: 14}
    optimizer.lr: 2.50e-3
    train.batch_size: 320
  - name: 436M
    tokens: 87.9e9
    model: {width: 1168, layers: 16, moe.hidden: 528, mlp.hidden: 4752}
    model.mixers: {mla.heads: 16, kda.heads: 16}
    optimizer.lr: 2.20e-3
    train.batch_size: 384
  - name: 528M
    tokens: 119.0e9
    model: {width: 1264, layers: 17, moe.hidden: 560, mlp.hidden: 5040}
    model.mixers: {mla.heads: 17, kda.heads: 17}
    optimizer.lr: 2.02e-3
    train.batch_size: 432
