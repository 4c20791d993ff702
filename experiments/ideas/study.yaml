# Ten ideas, each alone, against a small Llama that is trained with Muon.
name: ideas
plugins:
  - ../../configs/ideas/differential_attention.py
  - ../../configs/ideas/dynamic_tanh.py
  - ../../configs/ideas/gla.py
  - ../../configs/ideas/hyper_connections.py
  - ../../configs/ideas/multi_token_prediction.py
  - ../../configs/ideas/normuon.py
  - ../../configs/ideas/sliding_window.py
  - ../../configs/ideas/softmax_moe.py
  - ../../configs/ideas/value_embeddings.py
  - ../../configs/ideas/value_residual.py
base:  # Sizes are stated at width 64, and scale with the rung.
  extends: ../../configs/english.yaml
  model: {pattern: [attention], moe: null, residual: plain}
  model.mixers.attention: {kind: gqa, heads: 8, head_dim: 8}
  optimizer.kind: muon
arms:
  baseline: {}
  value_residual: {model.mixers.attention.kind: value_residual}
  value_embeddings: {model.mixers.attention.kind: value_embeddings}
  differential_attention: {model.mixers.attention.kind: differential_attention}
  sliding_window: {model.mixers.attention: {kind: sliding_window, window: 32}}
  gla: {model.mixers.attention: {kind: gla, heads: 4, key_dim: 8, value_dim: 16}}
  multi_token_prediction: {model.loss: {kind: multi_token_prediction, heads: 8, head_dim: 8, hidden: 192}}
  hyper_connections: {model.residual: {kind: hyper_connections, streams: 4}}
  softmax_moe: {model.moe: {kind: softmax_moe, experts: 8, top_k: 2, hidden: 96}, model.dense_layers: 0}
  dynamic_tanh: {model.norm: {kind: dynamic_tanh, alpha: 1}, model.embedding: scaled_embedding}
  normuon: {optimizer.kind: normuon}
rungs: [32, 48]
seeds: 3
tokens_per_param: 6
tuning: {rates: [0.008, 0.016, 0.032], rungs: 1}
