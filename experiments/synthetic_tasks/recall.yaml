# Which mixer recalls what 16 keys were bound to?
extends: palindrome.yaml
base.data.task: {kind: recall, symbols: 16, keys: 32}
