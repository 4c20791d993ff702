"""Contract checks for the author of a plugin.

Each raises AssertionError, naming the broken promise and the fix. With two or more devices
(JAX_NUM_CPU_DEVICES=2 simulates them), each also splits the work along every mesh axis in turn,
which must change nothing.
"""

from kimijax.testing.export import check_export
from kimijax.testing.layers import (
    check_embedding,
    check_feed_forward,
    check_head,
    check_mixer,
    check_norm,
)
from kimijax.testing.losses import check_loss
from kimijax.testing.models import check_model
from kimijax.testing.optimizers import check_optimizer, check_schedule
from kimijax.testing.residuals import check_residual

__all__ = [
    "check_embedding",
    "check_export",
    "check_feed_forward",
    "check_head",
    "check_loss",
    "check_mixer",
    "check_model",
    "check_norm",
    "check_optimizer",
    "check_residual",
    "check_schedule",
]
