"""A private Ray stays on loopback, and nothing of it outlives its user."""

import ipaddress
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from outrider import LLM, ConfigError
from outrider.cluster.private_ray import private_home
from tests.support.cluster import is_alive, kill_tree, wait_until

SCRIPT = """
import gc, signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell that runs the tests in the background ignores it
from outrider import LLM, SamplingParams, StructuredOutputsParams
llm = LLM(sys.argv[1], placement="fused")
llm.generate("hi", SamplingParams(structured_outputs=StructuredOutputsParams(regex="a")), use_tqdm=False)
print("ready", flush=True)
ending = input()
if ending == "collect":
    del llm
    gc.collect()
    input()
while ending == "interrupt":
    llm.generate("hi", SamplingParams(max_tokens=400), use_tqdm=False)
"""
# Every Python process of the Ray records the hosts that it looks up or connects to.
AUDIT = """
import os, sys
def record(event, arguments):
    address = arguments if event == "socket.getaddrinfo" else arguments[1] if event == "socket.connect" else None
    if isinstance(address, tuple) and address[0]:
        with open(os.environ["HOSTS_LOG"], "a") as log:
            print(address[0], file=log)
sys.addaudithook(record)
"""


def is_loopback(host):
    if host == "localhost":
        return True
    try:
        return ipaddress.ip_address(host.removeprefix("::ffff:")).is_loopback
    except ValueError:
        return False


@pytest.mark.parametrize("ending", ["exit", "interrupt", "collect"])
def test_a_private_ray_stays_on_this_machine_and_leaves_nothing(tiny_model, tmp_path, ending):
    home, hosts = tmp_path / "home", tmp_path / "hosts"
    home.mkdir()
    (tmp_path / "sitecustomize.py").write_text(AUDIT)
    env = os.environ | {"HOME": str(home), "HOSTS_LOG": str(hosts)}
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    env["TMPDIR"] = str(tmp_path)  # too long for the path of a socket
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        [sys.executable, "-c", SCRIPT, tiny_model()], env=env, start_new_session=True, **pipes
    ) as user:
        try:
            assert "ready\n" in iter(user.stdout.readline, "")
            children = psutil.Process(user.pid).children(recursive=True)
            sockets = [
                socket for process in [psutil.Process(user.pid), *children] for socket in process.net_connections()
            ]
            assert len(children) >= 5 and sockets
            assert all(
                is_loopback(address.ip) for socket in sockets for address in (socket.laddr, socket.raddr) if address
            )
            print(ending, file=user.stdin, flush=True)
            if ending == "interrupt":
                os.killpg(user.pid, signal.SIGINT)  # as a terminal does
            wait_until(lambda: not any(map(is_alive, children)))
            if ending == "collect":
                assert user.poll() is None
            else:
                user.wait(60)
        finally:
            kill_tree(user.pid)
    assert all(map(is_loopback, hosts.read_text().split()))
    assert not (home / ".ray").exists()


def test_a_failed_start_is_one_clear_error_and_leaves_nothing(tiny_model):
    before = set(psutil.Process().children(recursive=True))
    with pytest.raises(ConfigError, match="too little memory"):
        LLM(tiny_model(), kv_cache_memory_bytes=10**15)
    wait_until(lambda: not any(map(is_alive, set(psutil.Process().children(recursive=True)) - before)))


def test_the_home_of_a_killed_process_is_removed_and_that_of_a_living_one_is_kept():
    script = """
from outrider.cluster.private_ray import private_home
with private_home() as home:
    print(home, flush=True)
    input()
"""
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as user:
        home = Path(user.stdout.readline().decode().strip())
        with private_home():
            assert home.is_dir()
        user.kill()
    with private_home():
        assert not home.exists()
