"""Kimi's reinforcement learning: which tasks to play, what each episode earns, and the loss."""
