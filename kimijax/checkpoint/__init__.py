"""Orbax checkpoints: one folder per step, holding `weights`, `optimizer` and `progress`.

Weights and optimizer state are stored by dotted path, so reading them needs no class of ours, and
they restore onto any mesh. A step's folder gets its name only once it is complete. A bucket
cannot rename folders, so there Orbax marks a complete one with a file.

Each chunk of an array ends in a CRC-32C, which TensorStore checks whenever it reads that chunk.
The small files that describe the arrays are sealed.
"""

from kimijax.checkpoint.read import open_arrays, restore
from kimijax.checkpoint.write import CRC, Writer, seal_step, writing

__all__ = ["CRC", "Writer", "open_arrays", "restore", "seal_step", "writing"]
