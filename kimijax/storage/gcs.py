"""Substitutes for what Google Cloud Storage lacks: locks, appending, and local paths.

Each function takes a local path as well, so that callers need not tell the two apart.
"""

import contextlib
import hashlib
import logging
import os
import shutil
import threading
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from kimijax.errors import UserError
from kimijax.storage import files

logger = logging.getLogger(__name__)

RENEW_SECONDS = 10.0
LEASE_SECONDS = 60.0
"""A lock that is not renewed for this long belonged to a process that has died."""
UPLOAD_SECONDS = 30.0


def kvstore(folder: Path) -> dict[str, str]:
    """Return TensorStore's spec of a folder, with the driver that Orbax uses for its bucket."""
    if not files.is_remote(folder):
        return {"driver": "file", "path": f"{folder.resolve()}/"}
    # Orbax has no public form of this. Its oldest supported version has it in the same place.
    from orbax.checkpoint._src.serialization.tensorstore_utils import build_kvstore_tspec

    store = build_kvstore_tspec(str(folder), use_ocdbt=False)
    return store | {"path": f"{store['path']}/".lstrip("/")}


@contextlib.contextmanager
def explain_errors(path: Path) -> Iterator[None]:
    """Turn a bucket's refusal into a `UserError`. Each client has error types of its own."""
    try:
        yield
    except Exception as error:
        if isinstance(error, UserError) or not files.is_remote(path):
            raise
        raise UserError(
            f"{path} cannot be reached: {str(error)[:300]}\n"
            "Check that the bucket exists, and that this machine's credentials may use it."
        ) from error


def remove_tree(folder: Any) -> None:
    if files.is_remote(folder):
        folder.rmtree(missing_ok=True)
    else:
        shutil.rmtree(folder)


def local_copy(folder: Path, patterns: Iterable[str]) -> Path:
    """Return a local folder with the files that match. Copies are cached by their content."""
    if not files.is_remote(folder):
        return folder
    with explain_errors(folder):
        found = sorted({file for pattern in patterns for file in folder.glob(pattern)})
        contents = {str(file).removeprefix(f"{folder}/"): file.read_bytes() for file in found}
    hashes = [(name, hashlib.sha256(content).digest()) for name, content in contents.items()]
    copy = _cache_for("copies", repr(hashes))
    for name, content in contents.items():
        files.write_atomic(copy / name, content)
    return copy


def _cache_for(kind: str, key: str) -> Path:
    return files.cache_dir() / kind / hashlib.sha256(key.encode()).hexdigest()[:16]


def files_under(folder: Path) -> Iterator[Path]:
    """Yield the visible files at any depth. A bucket's paths have no `rglob`."""
    for entry in folder.glob("[!.]*"):
        yield from files_under(entry) if entry.is_dir() else [entry]


def upload(source: Path, target: Path) -> None:
    with source.open("rb") as file, target.open("wb") as destination:
        shutil.copyfileobj(file, destination)


@contextlib.contextmanager
def _repeating(action: Callable[[], None], seconds: float) -> Iterator[None]:
    """Repeat an action in a background thread. After a failure, it is simply tried again."""
    done = threading.Event()

    def repeat() -> None:
        while not done.wait(seconds):
            try:
                action()
            except UserError as error:
                logger.warning("warning: %s", error)

    thread = threading.Thread(target=repeat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


@contextlib.contextmanager
def _lease(folder: Path) -> Iterator[None]:
    """Hold a lock object, which a conditional write claims and further writes renew.

    An object that stops changing shows that its holder has died, so no two clocks have to agree.
    """
    import tensorstore

    owner = uuid.uuid4().hex.encode()

    def read() -> Any:
        with explain_errors(folder):
            return store.read(files.LOCK).result()

    def replace(seen: Any, content: bytes | None) -> bool:
        """Write, or delete, unless the object has changed since it was seen."""
        with explain_errors(folder):
            written = store.write(files.LOCK, content, if_equal=seen.stamp.generation)
            return bool(written.result().generation)

    def renew() -> None:
        if (seen := read()).value == owner:
            replace(seen, owner)
        else:  # After a long freeze, say. Even an orderly stop would write into the other's run.
            logger.error("error: another process has taken over %s. This one ends.", folder)
            os._exit(1)

    with explain_errors(folder):
        store = tensorstore.KvStore.open(kvstore(folder)).result()
    seen, deadline = read(), time.monotonic() + LEASE_SECONDS
    if seen.value:
        logger.info("%s is locked. Waiting to see whether its holder lives", folder)
    while seen.value and time.monotonic() < deadline:
        time.sleep(RENEW_SECONDS / 4)
        before, seen = seen, read()
        if seen.value and seen.stamp.generation != before.stamp.generation:
            raise files.in_use(folder)
    if not replace(seen, owner):
        raise files.in_use(folder)
    try:
        with _repeating(renew, RENEW_SECONDS):
            yield
    finally:
        if (seen := read()).value == owner:
            replace(seen, None)


def exclusive(folder: Path) -> contextlib.AbstractContextManager[None]:
    """Lock a folder. In a bucket, the lock of a killed process lasts for `LEASE_SECONDS`."""
    return _lease(folder) if files.is_remote(folder) else files.exclusive(folder)


@contextlib.contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Yield a folder to fill. GCS has no atomic rename, so write the commit marker last."""
    if not files.is_remote(path):
        with files.atomic_folder(path) as scratch:
            yield scratch
        return
    with exclusive(path):
        if not files.is_vacant(path):
            raise UserError(f"{path} already exists and is not empty. Choose another with --out.")
        yield path


@contextlib.contextmanager
def upload_mirror(folder: Path) -> Iterator[tuple[Path, Callable[[], None]]]:
    """Yield a local folder for files that grow, and a function that uploads it to `folder`.

    It is also uploaded periodically and at the end. The caller must hold the folder's lock.
    """
    if not files.is_remote(folder):
        yield folder, lambda: None
        return
    local = _cache_for("mirrors", str(folder)) / folder.name
    shutil.rmtree(local, ignore_errors=True)
    local.mkdir(parents=True)
    sent: dict[Path, tuple[int, int]] = {}
    sending = threading.Lock()

    def send() -> None:
        with sending, explain_errors(folder):
            for file in local.rglob("[!.]*"):
                if file.is_file() and not file.is_symlink():
                    status = file.stat()
                    if sent.get(file) != (version := (status.st_size, status.st_mtime_ns)):
                        upload(file, folder / file.relative_to(local).as_posix())
                        sent[file] = version

    try:
        with _repeating(send, UPLOAD_SECONDS):
            yield local, send
    finally:
        send()
        shutil.rmtree(local, ignore_errors=True)
