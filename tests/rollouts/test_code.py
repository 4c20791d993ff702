"""The code tool: off unless it is asked for, and within its limits when it is."""

import asyncio
import fcntl
import sys
import time

import pytest

from kimijax.errors import UserError
from kimijax.rollouts import Group
from kimijax.rollouts.built_in import Questions
from kimijax.rollouts.tools.code import CodeTool
from tests.rollouts.conftest import calling, play


def run(code, **settings):
    return asyncio.run(CodeTool(**settings).python(code))


@pytest.mark.parametrize(("code", "result"), [(None, "Error: there is no tool"), ({}, "é42\n")])
def test_code_runs_only_if_it_is_turned_on(code, result):
    def script(dialogue):
        return "" if dialogue.messages[1:] else calling(("python", {"code": "print(f'é{6 * 7}')"}))

    group = Group.of(Questions(path=".", code=code), {"prompt": "?", "answer": 42})
    assert play([group], script)[0].messages[2]["content"].startswith(result)


def test_it_starts_in_an_empty_folder_without_the_users_variables(monkeypatch):
    monkeypatch.setenv("MY_KEY", "sesame")
    assert run("import os; print(os.listdir(), os.environ.get('MY_KEY'))") == "[] None\n"


def test_errors_and_limits_are_results():
    assert run("1 / 0").endswith("ZeroDivisionError: division by zero\n\n[exit status 1]")
    assert run("print('x' * 99)", output=3) == "xxx\n[output cut short]"
    assert run("import time; time.sleep(60)", seconds=0.1).endswith("[stopped after 0.1 s]")
    if sys.platform == "linux":
        assert "MemoryError" in run("bytearray(2**29)", megabytes=256)
    with pytest.raises(UserError, match=r"code\.interpreter"):
        run("", interpreter=["no-such-python"])


def test_cancelling_ends_the_process_and_its_children(tmp_path):
    lock, ready = tmp_path / "lock", tmp_path / "ready"
    code = f"import fcntl, os, time\nfcntl.flock(held := open({str(lock)!r}, 'w'), fcntl.LOCK_EX)\n"
    code += f"os.fork()\nopen({str(ready)!r}, 'w')\ntime.sleep(60)"

    async def main():
        call = asyncio.create_task(CodeTool(seconds=60).python(code))
        while not ready.exists() and not call.done():
            await asyncio.sleep(0.01)
        call.cancel()
        await asyncio.wait([call])
        assert call.cancelled()

    asyncio.run(main())
    start = time.monotonic()
    with lock.open() as file:
        fcntl.flock(file, fcntl.LOCK_EX)  # free only once both have ended
    assert time.monotonic() - start < 30
