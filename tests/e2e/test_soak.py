"""The soak's watch over processes finds the leaks that it is there for."""

import subprocess
import sys

import psutil
import pytest

from benchmarks.soak_processes import Processes

# Runs each line that it reads, and then answers.
OBEDIENT = "import sys\nkept = []\nfor line in sys.stdin:\n    exec(line)\n    print(flush=True)"


@pytest.mark.parametrize(
    ("step", "is_leak"),
    [("kept.append(b'x' * 2**22)", True), ("kept += [open(sys.executable) for _ in range(8)]", True), ("pass", False)],
    ids=["memory", "files", "flat"],
)
def test_growth_is_reported(step, is_leak):
    processes, pipes = Processes(), {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", OBEDIENT], **pipes) as child:
        processes.roles[child.pid] = "suspect"
        for _ in range(8):
            print(step, file=child.stdin, flush=True)
            child.stdout.readline()
            processes.sample()
        watched = psutil.Process(child.pid)
        assert watched in processes.alive()
    assert watched not in processes.alive()
    assert any(leak.startswith("suspect") for leak in processes.report(0, {})) == is_leak
