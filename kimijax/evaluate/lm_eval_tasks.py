"""Tasks of lm-evaluation-harness as evaluation sets. Importing this needs that package."""

import contextlib
import functools
import glob
import inspect
import io
import json
import numbers
import random
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import datasets
import numpy as np
from lm_eval.api.model import LM
from lm_eval.evaluator import evaluate
from lm_eval.tasks import TaskManager
from lm_eval.tasks._yaml_loader import load_yaml

from kimijax.config.base import Raw, digest
from kimijax.config.plugins import Plugin, plugin_of
from kimijax.config.sources import is_installed
from kimijax.data import Source, TaskSetConfig, Tokenizer
from kimijax.data.config import YAML, TextConfig
from kimijax.data.shards import prepared_folder
from kimijax.data.sources.files import files_fingerprint, list_files
from kimijax.errors import UserError, suggest
from kimijax.evaluate.lm_eval_model import DryRunModel, HarnessModel, generation_settings
from kimijax.evaluate.perplexity import Scorer
from kimijax.models import ModelConfig, cache_size

# Raise this with any change to how requests are answered.
_VERSION = 1
_SEED = 1234  # the harness's own, so that examples have the same few shots as they do there
_GRADING = ("output_type", "metric_list", "filter_list", "process_results", "repeats")
_code_seen: dict[Path, str] = {}
_built_in = functools.cache(TaskManager)

# Otherwise even a local file is counted as a download, by a request to Hugging Face's storage.
datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False


class TaskSet:
    is_text = False

    def __init__(
        self, config: TaskSetConfig, trained_on: Sequence[TextConfig], seq_len: int
    ) -> None:
        try:
            self._task = _load(config, Path.cwd(), _files_digest(config.task))
        except UserError:
            raise
        except Exception as error:  # It may come from the task's own code, or from any library.
            cause = f"{type(error).__name__}: {str(error).strip()[:300]}"
            raise UserError(
                f"lm-eval cannot run {config.task} ({cause}). "
                "Correct the task, or check that its data set can be reached."
            ) from error
        self.contents, self.metrics = self._task.contents, self._task.metrics
        self.fingerprint = digest([_VERSION, self.contents, seq_len])
        for settings in self._task.generations:
            generation_settings(settings, seq_len)
        sources = [s for text in trained_on for s in text.sources if not prepared_folder(s)]
        for source in dict.fromkeys(sources) if self._task.files else ():
            for file in self._task.files.intersection(map(Path.resolve, list_files(source))):
                raise UserError(f"its examples, {file}, are among the training files. Move them.")

    def check(self, model: ModelConfig, tokenizer: Tokenizer) -> None:
        if self._task.generations:
            cache_size(model)  # Every mixer must be able to decode.

    def score(self, scorer: Scorer) -> dict[str, float]:
        results = self._task.run(HarnessModel(scorer))["results"]
        return {name: float(results[task][key]) for name, task, key, _ in self._task.reported}


class _Task:
    """A loaded task. A dry run without a model shows any fault, its requests and its metrics."""

    def __init__(self, config: TaskSetConfig) -> None:
        self._limit = config.limit
        with _seeded():
            self._loaded = _build(config.task)
        tasks = self._loaded["tasks"].values()
        for task in tasks:
            _adjust(task, config)
        self.files = {file.resolve() for task in tasks for file in _example_files(task)}
        results = self.run(dry_run := DryRunModel(), log_samples=True)
        self.generations = dry_run.generations
        if config.generation_kwargs and not self.generations:
            raise UserError(f"{config.task} generates no text. Remove generation_kwargs.")

        self.reported = list(_reported(results))
        self.metrics = {name: higher_is_better for name, _, _, higher_is_better in self.reported}
        if not self.metrics:
            raise UserError(f"{config.task} reports no number. Give it a metric_list.")
        requests = [
            [(s["arguments"], s["target"], s["doc_hash"]) for s in samples]
            for samples in results["samples"].values()
        ]
        grading = [[task.get_config(key) for key in _GRADING] for task in tasks]
        pooling = [repr(group.aggregate_metric_list) for group in self._loaded["groups"].values()]
        described = json.dumps([requests, grading, pooling, self.metrics], default=_source_of)
        self.contents = digest(described)

    def run(self, model: LM, *, log_samples: bool = False) -> Any:
        for task in self._loaded["tasks"].values():
            task.set_fewshot_seed(_SEED)
        with _seeded(), contextlib.redirect_stderr(io.StringIO()):  # It has bars for every step.
            return evaluate(
                model, self._loaded, self._limit, bootstrap_iters=0, log_samples=log_samples
            )


@functools.cache
def _load(config: TaskSetConfig, *state: object) -> _Task:
    return _Task(config)


def _task_file(spec: str) -> Path | None:
    path = Path(spec).expanduser()
    if spec.endswith(YAML) and not path.is_file():
        raise UserError(f"{spec}: no such task file. Check the path.")
    return path if path.is_file() else None


def _files_digest(spec: str) -> str | None:
    """Return a digest that changes when a task's file, its data or the code beside it does."""
    if not (path := _task_file(spec)):
        return None
    settings = _located(load_yaml(path, resolve_func=False), path.parent)
    data = files_fingerprint([Source(path=str(file)) for file in _files(_data_files(settings))])
    return digest([repr(settings), data, _reload_changed_code(path.resolve().parent)])


def _reload_changed_code(folder: Path) -> str:
    """Return a digest of a folder's modules. If it has changed, make Python import them anew."""
    code = {file: Plugin.read(file) for file in sorted(folder.glob("*.py"))}
    state = digest([each.digest for each in code.values()])
    if _code_seen.setdefault(folder, state) != state:
        _code_seen[folder] = state
        files = {*code, *(folder / name for each in code.values() for name in each.modules)}
        for name, module in list(sys.modules.items()):
            origin = str(getattr(module, "__dict__", {}).get("__file__"))
            if name != "__main__" and not plugin_of(name) and Path(origin) in files:
                del sys.modules[name]
    return state


def _build(spec: str) -> Any:
    if path := _task_file(spec):
        settings = _located(load_yaml(path), path.parent)
        if isinstance(settings.get("task"), list):  # a group, whose tasks lie beside it
            return TaskManager(include_path=path.parent).load(settings["group"])
        return TaskManager(include_defaults=False).load(settings)
    if spec not in (known := _built_in().all_tasks):
        advice = suggest(spec, known)
        advice = advice if advice.endswith("?") else "For the names, run: lm-eval ls tasks"
        raise UserError(f"{spec} is neither a task of lm-eval nor a YAML file. {advice}")
    return _built_in().load(spec)


def _data_files(settings: Raw) -> Any:
    return (settings.get("dataset_kwargs") or {}).get("data_files")


def _located(settings: Raw, folder: Path) -> Raw:
    """Look beside the task's file for data files that are not in the working directory."""

    def locate(files: Any) -> Any:
        if isinstance(files, dict):
            return {split: locate(each) for split, each in files.items()}
        if isinstance(files, list):
            return list(map(locate, files))
        beside = str(folder / files)
        return beside if not _files(files) and _files(beside) else files

    if files := _data_files(settings):
        settings["dataset_kwargs"]["data_files"] = locate(files)
    return settings


def _files(patterns: Any) -> list[Path]:
    if isinstance(patterns, str):
        return sorted(map(Path, glob.glob(patterns, recursive=True)))  # noqa: PTH207
    listed = patterns.values() if isinstance(patterns, dict) else patterns or ()
    return [file for each in listed for file in _files(each)]


def _example_files(task: Any) -> list[Path]:
    files = _data_files({"dataset_kwargs": task.get_config("dataset_kwargs")})
    split = task.get_config("test_split") or task.get_config("validation_split")
    return _files(files.get(split) if isinstance(files, dict) else files)


def _adjust(task: Any, config: TaskSetConfig) -> None:
    if getattr(task, "UNSAFE_CODE", False):
        raise UserError(f"{task.task_name} would run code that the model writes. Choose another.")
    if config.num_fewshot is not None:
        task.set_config("num_fewshot", config.num_fewshot)
    if config.generation_kwargs and task.get_config("output_type") == "generate_until":
        task.set_config("generation_kwargs", config.generation_kwargs, update=True)


def _reported(results: Any) -> Iterator[tuple[str, str, str, bool]]:
    """Yield each metric's name, its task and key in the results, and whether higher is better.

    A group gives its pooled metrics if it has any. Names tell tasks and filters apart if they must.
    """
    members = {member for group in results["group_subtasks"].values() for member in group}
    scored = {task: row for task, row in results["results"].items() if "," in "".join(row)}
    scored = {task: row for task, row in scored.items() if task not in members} or scored
    for task, row in scored.items():
        for metric, higher_is_better in results["higher_is_better"][task].items():
            keys = [key for key in row if key.startswith(f"{metric},")]
            for key in keys:
                name = key if len(keys) > 1 else metric
                name = f"{task}_{name}" if len(scored) > 1 else name
                if isinstance(row[key], numbers.Real) and higher_is_better is not None:
                    yield re.sub(r"\W+", "_", name), task, key, higher_is_better


def _source_of(value: Any) -> str:
    """Describe a function by its code, never its address, and a user's also by its modules."""
    value = getattr(value, "func", value)
    with contextlib.suppress(TypeError, OSError):
        source, file = inspect.getsource(value), inspect.getfile(value)
        return source if is_installed(file) else source + Plugin.read(Path(file)).digest
    return getattr(value, "__qualname__", None) or str(value)


@contextlib.contextmanager
def _seeded() -> Iterator[None]:
    """Seed the global generators as the harness does, since some tasks draw from them."""
    states = random.getstate(), np.random.get_state()
    random.seed(0)
    np.random.seed(_SEED)
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
