"""A tool that runs the model's Python. It guards against accidents, and is no sandbox."""

import asyncio
import contextlib
import os
import signal
import sys
import tempfile
import weakref

from pydantic import Field, PositiveFloat, PositiveInt

from kimijax.config.base import Config
from kimijax.errors import Limit, UserError

OUTPUT = Limit("Bytes of a script's output that the model sees", 2**24, "Lower code.output.")

# The child limits itself, since running code between fork and exec is unsafe beside JAX's threads.
_START = """
import contextlib, resource, sys
for kind, most in zip(("AS", "FSIZE", "CPU", "CORE"), map(int, sys.argv[1:])):
    with contextlib.suppress(ValueError):  # The limit is lower already, or the system lacks it.
        resource.setrlimit(getattr(resource, "RLIMIT_" + kind), (most, most))
exec(compile(sys.stdin.buffer.read(), "<code>", "exec"), {"__name__": "__main__"})
"""
_semaphores = weakref.WeakKeyDictionary[object, asyncio.Semaphore]()


class CodeTool(Config):
    """`interpreter` is the command that starts Python. Put a real sandbox's command in front."""

    seconds: PositiveFloat = 10
    megabytes: PositiveInt = 1024  # the limit of a process's memory, and of each file it writes
    output: int = Field(4096, gt=0, le=OUTPUT.most)  # the bytes of output that the model sees
    interpreter: tuple[str, ...] | None = Field(None, min_length=1)

    async def python(self, code: str) -> str:
        """Run a Python script and return what it prints. Nothing is kept between calls."""
        # With more scripts than processors, correct ones would run out of time, or of memory.
        processors = asyncio.Semaphore(os.cpu_count() or 1)
        async with _semaphores.setdefault(asyncio.get_running_loop(), processors):
            return await self._run(code)

    async def _run(self, code: str) -> str:
        with (
            tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
            tempfile.TemporaryFile() as script,
            tempfile.TemporaryFile() as printed,
        ):
            script.write(code.encode())
            script.seek(0)
            process = await self._start(folder, script.fileno(), printed.fileno())
            try:
                status = await asyncio.wait_for(process.wait(), self.seconds)
                notes = [f"[exit status {status}]"] if status else []
            except TimeoutError:
                notes = [f"[stopped after {self.seconds:g} s]"]
            finally:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGKILL)
                await process.wait()
            printed.seek(0)
            text = printed.read(self.output).decode(errors="replace")
            return "\n".join([text, *["[output cut short]"] * len(printed.read(1)), *notes])

    async def _start(self, folder: str, script: int, printed: int) -> asyncio.subprocess.Process:
        size = self.megabytes * 2**20
        limits = map(str, (size, size, int(self.seconds) + 2, 0))
        command = [*(self.interpreter or [sys.executable]), "-I", "-u", "-Xutf8", "-c", _START]
        try:
            return await asyncio.create_subprocess_exec(
                *command,
                *limits,
                stdin=script,
                stdout=printed,
                stderr=printed,
                cwd=folder,
                env={"PATH": os.environ.get("PATH", ""), "HOME": folder, "OMP_NUM_THREADS": "1"},
                start_new_session=True,
            )
        except (FileNotFoundError, PermissionError) as error:
            raise UserError(f"code.interpreter: {error}. Give a command that exists.") from error
