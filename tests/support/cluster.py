"""A real Ray cluster on loopback that addresses nothing outside this machine."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import psutil
from ray._private import ray_constants

from outrider.cluster.private_ray import private_environment

BIN = Path(sys.executable).parent
# `ray start` either replaces 127.0.0.1 by the machine's outside address, or refuses to add a node.
_RAY_ON_ONE_ADDRESS = """
from ray._private import ray_constants, services
from ray.scripts.scripts import main
services.get_node_ip_address = lambda address=None: "{ip}"
ray_constants.ENABLE_RAY_CLUSTER = True
main()
"""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.05)
    return result


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def kill_tree(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        root = psutil.Process(pid)
        for process in [root, *root.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()


class Cluster:
    """`env` is the environment for any process that joins it, with token authentication on.

    Give an `ip` only inside a network namespace that has no way out.
    """

    def __init__(self, num_cpus=4, resources=None, labels=None, ip="127.0.0.1", takes_jobs=False):
        self._ip = ip
        self._home = tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True)
        self._nodes = []
        port, dashboard_port, client_port = free_port(), free_port(), free_port()
        self.address = f"{ip}:{port}"
        self.dashboard_url = f"http://127.0.0.1:{dashboard_port}"
        self.client_address = f"ray://127.0.0.1:{client_port}"
        self.env = os.environ | private_environment(Path(self._home.name))
        self.env |= {"RAY_AUTH_MODE": "token", "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}"}
        self.env["RAY_prestart_worker_first_driver"] = "0"  # one for each declared core, mostly never used
        self._start(
            num_cpus,
            resources,
            labels,
            "--head",
            "--no-monitor",
            f"--port={port}",
            f"--include-dashboard={takes_jobs}",  # its processes take seconds to start
            f"--dashboard-port={dashboard_port}",
            f"--ray-client-server-port={client_port}",
            f"--temp-dir={self._home.name}",
            "--disable-usage-stats",
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for node in list(self._nodes):
            self.remove_node(node)
        self._home.cleanup()

    @contextlib.contextmanager
    def joinable(self):
        """Meanwhile this process may join it too."""
        with mock.patch.dict(os.environ, self.env), mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False):
            yield

    def add_node(self, num_cpus=1, resources=None, labels=None, ip=None, launcher=()):
        """`launcher` is a command that runs the node, such as one that enters another network namespace."""
        flags = f"--address={self.address}", "--include-log-monitor=false"  # the head node's shows why an actor stopped
        return self._start(num_cpus, resources, labels, *flags, ip=ip, launcher=launcher)

    def remove_node(self, node):
        self._nodes.remove(node)
        kill_tree(node.pid)
        node.wait()

    def run(self, *command, **options):
        """Runs a program of this Python environment as a client of the cluster."""
        return subprocess.run(command, env=self.env, capture_output=True, text=True, timeout=300, **options)

    def _start(self, num_cpus, resources, labels, *flags, ip=None, launcher=()):
        ip = ip or self._ip
        log = Path(self._home.name) / f"node-{time.monotonic_ns()}.log"
        command = [*launcher, sys.executable, "-u", "-c", _RAY_ON_ONE_ADDRESS.format(ip=ip), "start", "--block", *flags]
        command += [f"--node-ip-address={ip}", f"--num-cpus={num_cpus}"]
        resources = dict(resources or {})
        command += [f"--num-gpus={resources.pop('GPU', 0)}"]
        command += [f"--resources={json.dumps(resources)}", f"--labels={json.dumps(labels or {})}"]
        command += ["--object-store-memory=100000000", "--min-worker-port=0", "--max-worker-port=0"]
        command += [f"--dashboard-agent-listen-port={free_port()}"]
        with log.open("w") as output:
            node = subprocess.Popen(command, env=self.env, stdout=output, stderr=output)
        self._nodes.append(node)
        try:
            wait_until(lambda: "--block" in log.read_text() or node.poll() is not None, seconds=120)
            assert node.poll() is None, log.read_text()
        except BaseException:
            self.__exit__()
            raise
        return node
