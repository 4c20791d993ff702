"""Compares arms by their compute multipliers, under a random-effects model."""
