# A wide search that is small enough for a CPU. Within the budget, one agent can finish six cities and a swarm nine.
swarm:
  search: {kind: wide, path: [country, currency], items: [4, 9], size: 4096}
  critical_steps: 5
  calls: 3
  context: 700
  terse: true
  thinking: false
  subagents: {steps: 3, concurrency: 3}
tasks: 128
concurrency: 64
