# Three to nine cities, each with three dependent lookups. In six steps one agent can finish five, and a swarm nine.
swarm:
  search: {kind: masked, path: [next, next, next], items: [3, 9], size: 4096}
  critical_steps: 6
  calls: 3
  context: 560  # six steps of lookups
  terse: true
  thinking: false
  subagents: {steps: 4, concurrency: 3}
delegation: 0.4
tasks: 128
concurrency: 64
