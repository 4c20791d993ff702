"""Runs commands, and is killed or finds the disk full at one of their changes to files.

python under_fault.py kill|full NUMBER "prepare text.jsonl --out shards" ...
"""

import itertools
import os
import resource
import signal
import sys
from pathlib import Path

from kimijax import cli

CHANGES = {"os.mkdir", "os.remove", "os.rename", "os.rmdir"}


def arrange(fault, number):
    counter, here = itertools.count(1), str(Path.cwd())

    def hear(event, arguments):
        writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        path = str(arguments[0]) if writes or event in CHANGES else "/"
        if (path.startswith(here) or not path.startswith("/")) and next(counter) == number:
            if fault == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))

    sys.addaudithook(hear)


if __name__ == "__main__":
    fault, number, *commands = sys.argv[1:]
    arrange(fault, int(number))
    for command in commands:
        sys.argv = ["kimijax", *command.split()]
        try:
            cli.main()
        except SystemExit as end:
            if end.code:
                raise
