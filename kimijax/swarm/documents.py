"""The search over a user's own files."""

import itertools
import json
import os
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Literal

from pydantic import Field
from xopen import xopen

from kimijax.data import Source
from kimijax.data.config import ALL
from kimijax.data.media.decode import Media, page_texts
from kimijax.data.sources import readers
from kimijax.data.sources.files import list_files
from kimijax.data.sources.readers import is_blank, read_records, suffix_of, well_formed
from kimijax.data.sources.selection import is_report, matches, walk, warn_left_out
from kimijax.errors import Limit, UserError
from kimijax.rollouts import Task
from kimijax.storage.files import local_path
from kimijax.storage.text import FILE_BYTES, NotTextError, read_chunks
from kimijax.swarm.search import DocumentIndex, Search

FILES = Limit("Files among a swarm's documents", 2**16, "Give a folder with fewer, or a glob.")
CHARACTERS = Limit("Characters in a swarm's documents", 2**27, "Give fewer, or split the search.")

_MOST_NAMED = 20
_RECORDS = {".jsonl", ".ndjson", ".parquet"}
# These hold documents, so an answer that passed them over could be wrong.
_TO_CONVERT = {".doc", ".docx", ".epub", ".msg", ".odp", ".ods", ".odt", ".ppt", ".pptx"}
_TO_CONVERT |= {".xls", ".xlsx", ".7z", ".rar", ".tar", ".tgz", ".zip"}


class Documents(Search):
    kind: str = "documents"
    path: str = Field(min_length=1)  # a folder, a file or a glob
    question: str | None = None
    questions: str | None = None  # a file of records, each with `prompt` and maybe `answer`
    bad_files: Literal["refuse", "skip"] = "refuse"
    instructions: ClassVar[str] = "Answer from the documents, which you can search and read."

    def tasks(self) -> Iterator[Task]:
        if self.question:
            yield {"prompt": self.question}
        for file in self._question_files():
            for place, task in read_records(file, ["prompt", "answer"]):
                if not isinstance(task.get("prompt"), str) or not task["prompt"].strip():
                    raise UserError(f'{file}, {place}: has no text under "prompt". Add it.')
                answer, is_table = task.get("answer"), suffix_of(file) in readers.TABLES
                if is_table and isinstance(items := readers.from_cell(answer), list | dict):
                    answer = items
                yield {"prompt": task["prompt"], "answer": None if is_blank(answer) else answer}

    def tools(self) -> Sequence[Callable[..., Any]]:
        return self._index.search, self._index.read

    def contents(self) -> str:
        return self._index.fingerprint

    @cached_property
    def _index(self) -> DocumentIndex:
        """Leave out the files of questions, in which an agent could look up their answers."""
        without, skip = self._question_files(), self.bad_files == "skip"
        return DocumentIndex(read_documents(self.path, without=without, skip=skip))

    def _question_files(self) -> list[Path]:
        return list(list_files(Source(path=self.questions))) if self.questions else []


def read_documents(
    path: str, *, without: Collection[Path] = (), skip: bool = False
) -> dict[str, str]:
    """Return texts by title, which is a file's relative path, and a record's number if any.

    A document that cannot be read is refused, or with `skip` is listed, as other files are.
    """
    hidden = {file.resolve() for file in without}
    files = list(itertools.islice(_files(path), FILES.most + 1))
    FILES.check(len(files), path)
    files = [file for file in files if file.resolve() not in hidden]
    root = os.path.commonpath([file.absolute().parent for file in files] or [Path()])
    documents, others, faults, size = {}, [], [], 0
    for file in files:
        name = well_formed(file.absolute().relative_to(root).as_posix())
        try:
            texts = list(_texts(file, CHARACTERS.most - size))
        except NotTextError:
            others.append(name)
        except UserError as error:
            faults.append(f"\n  {error}")
        else:
            CHARACTERS.check(size := size + sum(map(len, texts)), path)
            for number, text in enumerate(texts, 1):
                documents[f"{name}#{number}" if texts[1:] else name] = text
    if faults and not skip:
        raise UserError(
            f"{len(faults)} of the documents cannot be read:{''.join(faults[:_MOST_NAMED])}\n"
            "Or answer without them: --set swarm.search.bad_files=skip"
        )
    left_out = {"as they are not text": others, "as they cannot be read": faults}
    warn_left_out(path, {reason: names for reason, names in left_out.items() if names})
    if not any(text.strip() for text in documents.values()):
        raise UserError(f"{path} holds no text. Give documents.")
    return documents


def _files(path: str) -> Iterator[Path]:
    """List the files. Unlike in training data, test results and a README are documents too."""
    if (source := Source(path=path, split=ALL)).is_on_hub:
        return list_files(source)
    paths = matches(Path(), str(local_path(path, "documents")), path)
    found = (file for each in paths for file in (walk(each) if each.is_dir() else [each]))
    # Office marks an open document with a file whose name begins with ~$.
    return (f for f in found if f.is_file() and not is_report(f) and f.name[:2] != "~$")


def _texts(file: Path, room: int) -> Iterator[str]:
    """Yield the documents of a file, and stop reading soon after `room` characters."""
    if (suffix := suffix_of(file)) in _TO_CONVERT:
        raise UserError(f"{file}: cannot read {suffix}. Unpack it, or save it as text, CSV or PDF.")
    if suffix in _RECORDS:
        yield from filter(str.strip, _within((_text_of(r) for _, r in read_records(file)), room))
    elif suffix == ".pdf":
        if not (text := "\n\n".join(page_texts(_pdf(file)))).strip():
            raise UserError(f"{file} holds no text. If it is a scan, run it through OCR first.")
        yield text
    else:
        yield "".join(_within(read_chunks(file), room))


def _within(texts: Iterator[str], room: int) -> Iterator[str]:
    while room >= 0 and (text := next(texts, None)) is not None:
        room -= len(text)
        yield text


def _text_of(record: dict[str, object]) -> str:
    """Put a record's other fields before its text, since they may say whose the text is."""
    fields = dict(record)
    text = fields.pop("text") if isinstance(fields.get("text"), str) else ""
    about = json.dumps(fields, ensure_ascii=False, default=str) + "\n" if fields else ""
    return well_formed(f"{about}{text}")


def _pdf(file: Path) -> Media:
    try:
        with xopen(file, "rb", threads=0) as opened:
            content = opened.read(FILE_BYTES.most + 1)
    except Exception as error:  # Each decompressor has errors of its own.
        raise UserError(f"{file} cannot be read ({error}). Fetch it again.") from error
    FILE_BYTES.check(len(content), file)
    return Media("pdf", str(file), content)
