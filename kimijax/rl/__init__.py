"""Reinforcement learning: task sampling, advantages and the policy-gradient losses."""
