"""Handles to a named service on a real Ray cluster, each used from a process of its own."""

import json
import subprocess
import sys
import textwrap

import pytest

from tests.support.cluster import Cluster, kill_tree, wait_until
from tests.support.engine import greedy, local, reply

PRELUDE = """
import asyncio, json, sys
import ray
from outrider import *
ADDRESS, MODEL = sys.argv[1:]
PARAMS = SamplingParams(temperature=0, max_tokens=40, ignore_eos=True)
ENDLESS = SamplingParams(max_tokens=None, ignore_eos=True, n=64)
OPTIONS = {"name": "shared", "address": ADDRESS, "num_threads": 1, "max_num_seqs": 4}
def tokens(outputs):
    return outputs[0].outputs[0].token_ids
"""


class Service:
    def __init__(self, cluster, model):
        self.cluster, self.model = cluster, model

    def command(self, script, address=None):
        return [sys.executable, "-c", PRELUDE + textwrap.dedent(script), address or self.cluster.address, self.model]

    def run(self, script, address=None):
        """The last line that the script prints, as JSON."""
        result = self.cluster.run(*self.command(script, address))
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout.splitlines()[-1])


@pytest.fixture(scope="module")
def service(tiny_model):
    with Cluster() as cluster:
        service = Service(cluster, tiny_model(max_position_embeddings=32768))
        service.run("LLM(MODEL, **OPTIONS); print(0)")
        yield service


@pytest.fixture(scope="module")
def expected(service):
    with local(service.model) as llm:
        return reply(llm, "hello", greedy()).token_ids


@pytest.mark.parametrize("way", ["address", "client_address"])
def test_a_service_outlives_its_launcher_and_serves_every_call(service, expected, way):
    script = """
        llm = connect("shared", ADDRESS)
        async def main():
            streamed = [token async for delta in llm.astream("hello", PARAMS) for token in delta.token_ids]
            return [streamed, tokens(await llm.agenerate("hello", PARAMS))]
        for _ in llm.stream("hello", ENDLESS):
            break
        results = [tokens(llm.generate("hello", PARAMS)), *asyncio.run(main())]
        print(json.dumps([results, llm.status()["requests"], llm.status()["cache"]["used_blocks"]]))
    """
    assert service.run(script, getattr(service.cluster, way)) == [[expected] * 3, {"running": 0, "waiting": 0}, 0]


def test_a_handle_travels_into_tasks_and_actors(service, expected):
    script = """
        llm = connect("shared", ADDRESS)
        @ray.remote
        def task(handle):
            return tokens(handle.generate("hello", PARAMS, use_tqdm=False))
        @ray.remote
        class User:
            def __init__(self, handle):
                self.handle = handle
            async def ask(self):
                return tokens(await self.handle.agenerate("hello", PARAMS))
        user = User.remote(llm)
        print(json.dumps(ray.get([task.remote(llm), task.remote(llm), user.ask.remote(), user.ask.remote()])))
    """
    assert service.run(script) == [expected] * 4


def test_a_dead_clients_requests_are_cancelled_and_an_idle_client_goes_on(service, expected):
    doomed = """
        stream = connect("shared", ADDRESS).stream("hello", ENDLESS)
        next(stream)
        print("streaming", flush=True)
        input()
    """
    idle = """
        llm = connect("shared", ADDRESS)
        print(llm.status()["requests"]["running"], flush=True)
        input()
        print(json.dumps(tokens(llm.generate("hello", PARAMS))))
    """
    pipes = {"env": service.cluster.env, "stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(service.command(doomed), **pipes) as victim:
        assert victim.stdout.readline() == "streaming\n"
        with subprocess.Popen(service.command(idle), **pipes) as bystander:
            assert bystander.stdout.readline() == "4\n"
            kill_tree(victim.pid)
            watch = """
                import time
                llm = connect("shared", ADDRESS)
                while llm.status()["cache"]["used_blocks"]:
                    time.sleep(0.5)
                time.sleep(3)  # so that the bystander's lease has run out too
                print(json.dumps(llm.status()["requests"]))
            """
            assert service.run(watch) == {"running": 0, "waiting": 0}
            assert json.loads(bystander.communicate("\n")[0]) == expected


def test_a_name_is_shared_by_the_same_config_and_refused_to_another(service, expected):
    script = """
        errors = []
        for attempt in (lambda: LLM(MODEL, **OPTIONS, dtype="float32"), lambda: connect("other", ADDRESS)):
            try:
                attempt()
            except OutriderError as error:
                errors.append(str(error))
        print(json.dumps([errors, tokens(LLM(MODEL, **OPTIONS).generate("hello", PARAMS))]))
    """
    (taken, unknown), tokens = service.run(script)
    assert "'shared' is running with another dtype" in taken and "no service named 'other'" in unknown
    assert tokens == expected


def test_a_client_of_another_version_is_refused(service):
    script = """
        from outrider.protocol import messages
        messages.PROTOCOL = "another"
        try:
            connect("shared", ADDRESS)
        except ConfigError as error:
            print(json.dumps(str(error)))
    """
    assert "another version" in service.run(script)


def test_a_client_whose_socket_is_out_of_the_services_reach_is_served(service, expected):
    """As that of another user is."""
    script = """
        import os
        llm = connect("shared", ADDRESS)
        os.unlink(llm._connection._transport.endpoint.socket.removeprefix("ipc://"))
        print(json.dumps(tokens(llm.generate("hello", PARAMS))))
    """
    assert service.run(script) == expected


@pytest.mark.slow
def test_a_client_that_pauses_for_longer_than_its_lease_gets_its_whole_reply(service):
    script = """
        import os, signal, subprocess
        llm = connect("shared", ADDRESS)
        params = SamplingParams(seed=1, max_tokens=1000, ignore_eos=True)
        calm = tokens(llm.generate("hello", params, use_tqdm=False))
        [scorer] = (actor["pid"] for actor in llm.status()["actors"] if actor["role"] == "scorer")
        stream = llm.stream("hello", params)
        first = next(stream).token_ids
        os.kill(scorer, signal.SIGSTOP)
        subprocess.run(f"kill -STOP {os.getpid()}; sleep 19; kill -CONT {os.getpid()} {scorer}", shell=True)
        whole = first + [token for delta in stream for token in delta.token_ids]
        print(json.dumps([whole == calm, llm.status()["totals"]["replays"]]))
    """
    assert service.run(script) == [True, 1]


@pytest.mark.slow
def test_a_frozen_front_ends_requests_in_an_error(service):
    script = """
        import os, signal
        llm = LLM(MODEL, address=ADDRESS, placement="fused", num_threads=1, recovery_timeout=1)
        front = ray.get(llm._connection._front.__ray_call__.remote(lambda _: os.getpid()))
        os.kill(front, signal.SIGSTOP)
        try:
            llm.generate("hello", PARAMS, use_tqdm=False)
        except ServiceError as error:
            print(json.dumps(str(error)))
        os.kill(front, signal.SIGCONT)
    """
    assert service.run(script) == "the service is gone"


def test_stopping_ends_open_streams_and_frees_every_actor(service):
    script = """
        from outrider.cluster import remote
        llm = connect("shared", ADDRESS)
        pids = [actor["pid"] for actor in llm.status()["actors"]]
        stream = llm.stream("hello", ENDLESS)
        next(stream)
        remote.stop("shared", ADDRESS)
        try:
            list(stream)
        except ServiceError:
            print(json.dumps([pids, remote.list_names(ADDRESS)]))
    """
    import psutil

    pids, names = service.run(script)
    assert (len(pids), names) == (4, [])
    wait_until(lambda: not any(map(psutil.pid_exists, pids)))
