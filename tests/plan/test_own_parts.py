"""Plans for a model whose embedding or loss has weights and FLOPs of its own."""

import pytest

from kimijax.config.base import merge, validate
from kimijax.config.mesh import MeshConfig
from kimijax.models import LanguageModel
from kimijax.plan.cost_model import CostModel
from kimijax.plan.counts import count_parameters
from kimijax.plan.parallelism import Parallelism
from kimijax.runs.config import RunConfig
from kimijax.runs.stages import stages_of
from tests.models import every_seam

RL = {"rl.environments.own": "outside", "data.sources": "unread.txt"}


class CostlyConfig(every_seam.AheadConfig):
    kind: str = "costly"

    def flops_per_token(self, width, vocabulary, seq_len):
        return 2 * width * (width + vocabulary)


def run(changes=(), **model):
    return validate(RunConfig, merge({"model": every_seam.config(**model).to_raw()}, dict(changes)))


def costs(config):
    return CostModel.of(config, LanguageModel(config.model), "gpu")


def test_tables_are_counted_as_they_are_declared():
    found = costs(config := run())
    assert found.table == 260 * (6 + 4 * 8)
    assert found.table + found.dense == count_parameters(config.model)[0]
    assert costs(run(embedding="lookup", tie_embeddings=True)).table == 260 * 4 * 8


@pytest.mark.parametrize(("changes", "paid"), [({}, True), (RL, False)])
def test_a_loss_costs_flops_and_memory_except_in_rl(changes, paid):
    free, costly = run(changes), run(changes, loss="costly")
    flops = [stages_of(config)[0].flops_per_token for config in (free, costly)]
    assert flops[1] - flops[0] == paid * 6 * 16 * (16 + 260)
    layout = Parallelism(MeshConfig(data=1), 1, "layer", True)
    assert (costs(costly).memory(layout) > costs(free).memory(layout)) == paid
