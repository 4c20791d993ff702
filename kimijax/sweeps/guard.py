"""Runs a command on chosen cores, and kills it when standard input closes.

The study holds the other end of that pipe, and the system closes it however the study dies, so
no trainer outlives it. This file is run as a script and needs only the standard library:

    python guard.py CORES COMMAND...
"""

import os
import signal
import subprocess
import sys
import threading


def main(cores: str, *command: str) -> int:
    if cores:
        os.sched_setaffinity(0, [int(core) for core in cores.split(",")])
    child = subprocess.Popen(command, stdin=subprocess.DEVNULL)
    signal.signal(signal.SIGTERM, lambda *_: child.terminate())

    def kill_when_orphaned() -> None:
        os.read(sys.stdin.fileno(), 1)
        child.kill()

    threading.Thread(target=kill_when_orphaned, daemon=True).start()
    code = child.wait()
    return code if code >= 0 else 128 - code


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
