# A run whose pattern names a mixer from a plugin: kimijax train configs/short_conv.yaml
extends: tiny
plugins: [short_conv.py]
model.pattern: [short_conv, mla]
