"""Moonshot AI's Kimi stack in JAX."""
