"""Everything about a run that is settled, and checked, before it trains or writes anything."""

import dataclasses
from pathlib import Path
from typing import Self

import jax

from kimijax import params
from kimijax.data import Corpus
from kimijax.evaluate.sets import EvalSets, eval_sets
from kimijax.models import LanguageModel
from kimijax.plan.counts import Plan, count
from kimijax.plan.mesh_search import Machine, check_room, choose_for_stage
from kimijax.runs.config import RunConfig
from kimijax.runs.corpora import open_corpora
from kimijax.runs.folder import RunFolder
from kimijax.runs.inherited import with_routing_of_init, with_start_token, with_stored_split
from kimijax.runs.stages import Stage, stages_of, up_to
from kimijax.runtime import distributed
from kimijax.storage.files import absolute, as_path
from kimijax.train.objectives import Objective, objectives_of
from kimijax.train.step import TrainStep


class StageSetup:
    """A stage's mesh, abstract model and training step. Nothing is compiled or allocated."""

    def __init__(self, stage: Stage, objective: Objective) -> None:
        self.stage, self.objective = stage, objective
        self.parallelism = choose_for_stage(stage, machine := Machine.here())
        with distributed.sync_errors():
            check_room(stage.config, self.parallelism, machine)
        self.mesh = self.parallelism.mesh.build()
        distributed.check_all_used(self.mesh)
        with jax.set_mesh(self.mesh):
            self.model = LanguageModel.outline(stage.config.model, self.mesh)
            self.frozen = stage.frozen(params.variables(self.model), params.roles(self.model))
            self.step = TrainStep(stage.config, self.model, objective.loss, self.frozen)


@dataclasses.dataclass(frozen=True)
class RunSetup:
    """A run's resolved config, with each stage's corpus and setup."""

    config: RunConfig
    folder: RunFolder
    corpora: list[Corpus]
    sets: EvalSets
    plan: Plan
    setups: list[StageSetup]

    @classmethod
    def of(cls, config: RunConfig, out: str | Path) -> Self:
        with distributed.sync_errors():
            folder = RunFolder(out)
            config = with_start_token(with_routing_of_init(with_stored_split(config, folder)))
            corpora = open_corpora(config)
            config = config.fitted_to(corpora[0].tokenizer)
            if others := corpora[0].config.also_held_out:  # The stages may have added to these.
                config = config.override({"data.also_held_out": [each.to_raw() for each in others]})
            if config.init:
                config = config.override({"init": str(absolute(as_path(config.init)))})
            sets = eval_sets(config)
        costs, stages = count(config), stages_of(config)
        setups = list(map(StageSetup, stages, objectives_of(stages, corpora)))
        for each in sets.values():
            each.check(stages[-1].config.model, corpora[-1].tokenizer)
        return cls(config, folder, corpora, sets, costs, setups)

    @property
    def stages(self) -> list[Stage]:
        return [setup.stage for setup in self.setups]

    def setup_at(self, step: int) -> StageSetup:
        """Return the setup of the stage that takes this step. Steps count from 1."""
        return self.setups[len(up_to(self.stages, step)) - 1]
