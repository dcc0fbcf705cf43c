"""Runs a module as a child process, with a connection that closes when either process ends."""

import os
import subprocess
import sys
from multiprocessing import Pipe
from multiprocessing.connection import Connection


def start_child(module: str, **environment: str) -> tuple[subprocess.Popen[bytes], Connection]:
    """Unlike `multiprocessing`, this neither forks a process that has threads nor runs the user's script again."""
    ours, theirs = Pipe()
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", module, str(theirs.fileno())],
            stdin=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
            env=os.environ | environment | {"PYTHONPATH": os.pathsep.join(sys.path)},  # with a Ray job's folders
            process_group=0,  # Ctrl-C in a terminal is for the parent to handle
        )
    return process, ours


def connect_to_parent() -> Connection:
    return Connection(int(sys.argv[1]))
