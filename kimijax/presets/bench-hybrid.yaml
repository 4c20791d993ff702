# The shape that experiments/step_time times beside transformers' KimiLinearForCausalLM.
extends: bench-mla
model:
  pattern: [kda, kda, kda, mla]
  mixers:
    kda: {heads: 4, head_dim: 64}
    mla: {rope: null}
