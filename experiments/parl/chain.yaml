# The control: one city and five dependent lookups, which take all six steps.
extends: wide.yaml
swarm.search: {path: [next, next, next, next, next], items: [1, 1], size: 512}
tasks: 32
