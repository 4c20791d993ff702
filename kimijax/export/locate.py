"""From a path or a name to the model that it stands for."""

from pathlib import Path

from kimijax.errors import UserError
from kimijax.export.hugging_face import SavedHuggingFace, download, is_hub_name
from kimijax.export.saved import SavedModel, SavedRun
from kimijax.runs.folder import RunFolder
from kimijax.storage.files import as_path, is_remote


def open_model(path: str | Path, *, trust_plugins: bool = False) -> SavedModel:
    """A run folder or a checkpoint in it, a Hugging Face folder or a Hub name. Reads no weights."""
    folder = as_path(path)
    if RunFolder(folder).record():
        return SavedRun(RunFolder(folder), trust_plugins)
    run = RunFolder(folder.parent.parent)
    if folder.parent == run.checkpoints and folder.name.isdecimal() and run.record():
        return SavedRun(run, trust_plugins, int(folder.name))
    if is_remote(folder):
        raise UserError(
            f"{path} has no run.json. Give a run folder; a Hugging Face folder must be local."
        )
    if (folder / "config.json").is_file():
        return SavedHuggingFace(folder, folder.resolve().name)
    if isinstance(path, str) and is_hub_name(path):
        return SavedHuggingFace(download(path), path)
    if (folder / "study.json").is_file():
        raise UserError(
            f"{path} is a study. Give one of its runs: the `run` column of its results.csv names "
            "their folders."
        )
    problem = "has neither a run.json nor a config.json" if folder.is_dir() else "is no folder"
    raise UserError(
        f"{path} {problem}. Give a run folder, a Hugging Face folder, or a Hub name as OWNER/NAME."
    )
