"""`kimijax prepare`: tokenize raw text once, into shards."""

import shlex
from typing import Annotated

import typer

from kimijax.cli.common import JsonOption, SetOption, emit
from kimijax.storage.files import local_path

PathsArgument = Annotated[
    list[str],
    typer.Argument(
        metavar="PATH...",
        help="Text, JSON, CSV or Parquet files, folders, globs or hf://datasets/OWNER/NAME.",
    ),
]
FolderOption = Annotated[str, typer.Option("--out", metavar="DIR", help="Where to write.")]
TokenizerOption = Annotated[
    str,
    typer.Option(
        "--tokenizer",
        metavar="NAME",
        help="bytes, bpe:N, a tokenizer.json, a tiktoken.model, their folder or a Hub name.",
    ),
]


def prepare(
    paths: PathsArgument,
    out: FolderOption = "prepared",
    tokenizer: TokenizerOption = "bytes",
    settings: SetOption = None,
    as_json: JsonOption = False,
) -> None:
    """Tokenize raw text once, into a folder to pass to --data."""
    from kimijax.config.base import merge, validate
    from kimijax.config.loading import parse_overrides
    from kimijax.data import DataConfig, prepare_corpus
    from kimijax.data.sources.files import left_out_of, of_one_split

    folder = local_path(out, "prepared shards")
    # Settings are spelled as in a run's config, where they lie under `data`, or without that.
    changes = {k.removeprefix("data."): v for k, v in parse_overrides(settings or []).items()}
    of_all = {key: changes.pop(key) for key in ("text_field", "split", "subset") if key in changes}
    raw = {"sources": [{"path": path, **of_all} for path in paths], "tokenizer": tokenizer}
    config = validate(DataConfig, merge(raw, changes))
    sources, of_arguments = of_one_split(config.sources)
    corpus = prepare_corpus(config.model_copy(update={"sources": tuple(sources)}), folder)
    lists = [of_arguments, *map(left_out_of, sources)]

    result = {
        "out": folder,
        "train_tokens": corpus.train_tokens,
        "held_out_tokens": corpus.held_out_tokens,
        "vocab_size": corpus.tokenizer.vocab_size,
        "fingerprint": corpus.fingerprint,
        "left_out": [name for each in lists for names in each.values() for name in names],
    }
    summary = (
        f"Wrote {corpus.train_tokens:,} training and {corpus.held_out_tokens:,} held-out tokens "
        f"(vocabulary {corpus.tokenizer.vocab_size:,}, fingerprint {corpus.fingerprint}).\n"
        f"Train on them with: --data {shlex.quote(str(folder))}"
    )
    emit(result, summary, as_json)
