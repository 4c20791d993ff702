"""Contract checks for the author of a new layer, residual scheme or optimizer.

Each raises AssertionError, naming the broken promise. With two or more devices
(JAX_NUM_CPU_DEVICES=2 simulates them), each also splits the work along every mesh axis in turn,
which must change nothing.
"""

from kimijax.testing.layers import check_feed_forward, check_mixer, check_residual
from kimijax.testing.optimizers import check_optimizer

__all__ = ["check_feed_forward", "check_mixer", "check_optimizer", "check_residual"]
