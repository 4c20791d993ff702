# A study whose arm names a mixer from a plugin: kimijax ladder configs/sliding_window.yaml
plugins: [ideas/sliding_window.py]
base: {extends: tiny, model.layers: 2, model.moe: null}
arms:
  full: {model.pattern: [gqa]}
  window:
    model.pattern: [sliding_window]
    model.mixers.sliding_window.window: 32
rungs: [32, 48, 64, 96]
seeds: 3
