# Which mixer keeps track of four stacks?
extends: palindrome.yaml
base.data.task: {kind: stack, symbols: 16, stacks: 4}
