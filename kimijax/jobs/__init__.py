"""A run as a job: its command, its place in Slurm's queue, and what surrounds it on a node.

Nothing here imports JAX, since each task of a Slurm job loads this beside its trainer.
"""
