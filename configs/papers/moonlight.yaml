# The ladder of "Muon is Scalable for LLM Training" (arXiv 2502.16982, table 2), at full size.
# The paper finds that Muon needs about 52% of AdamW's FLOPs.
#
#   kimijax plan configs/papers/moonlight.yaml
#   kimijax ladder configs/papers/moonlight.yaml --data SHARDS --cluster FILE
#
# The paper's text is not public, so compare multipliers with it, and not losses.
# Lines marked "ours" are assumptions where the paper is silent.
base:
  model:
    vocab_size: 163840  # ours: Moonlight's own
    width: 1536
    layers: 12
    pattern: [gqa]
    mixers.gqa: {head_dim: 128, group_size: 1}  # ours: "Llama" read as multi-head attention
    mlp.hidden: 5184
  optimizer:
    weight_decay: 0.1
    schedule: cosine  # ours, as are its floor of a tenth and the warm-up
  train: {seq_len: 8192, eval_tokens: 16777216}  # ours: the amount that is scored
warmup: 0.01
# As in the paper, Muon reuses the rates that were tuned for AdamW.
arms:
  adamw: {optimizer.kind: adamw}
  muon: {optimizer.kind: muon}
# A name is the paper's count of parameters without embeddings. Ours: mlp.hidden is the multiple
# of 64 that comes nearest to that count.
rungs:
  - name: 399M
    tokens: 8.92e9
    model: {width: 1536, layers: 12, mixers.gqa.heads: 12, mlp.hidden: 5184}
    optimizer.lr: 9.503e-4
    train.batch_size: 96
  - name: 545M
    tokens: 14.04e9
    model: {width: 1792, layers: 14, mixers.gqa.heads: 14, mlp.hidden: 4864}
    optimizer.lr: 9.143e-4
    train.batch_size: 128
  - name: 822M
    tokens: 20.76e9
    model: {width: 2048, layers: 16, mixers.gqa.heads: 16, mlp.hidden: 5632}
    optimizer.lr: 8.825e-4
    train.batch_size: 160
  - name: 1100M
    tokens: 28.54e9
    model: {width: 2304, layers: 18, mixers.gqa.heads: 18, mlp.hidden: 5760}
    optimizer.lr: 8.561e-4
    train.batch_size: 192
  - name: 1500M
    tokens: 38.91e9
    model: {width: 2560, layers: 20, mixers.gqa.heads: 20, mlp.hidden: 6336}
    optimizer.lr: 8.305e-4
    train.batch_size: 256
