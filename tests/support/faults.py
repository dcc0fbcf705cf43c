"""A service spread over a real Ray cluster, a mixed load for it, and faults to inflict on it."""

import contextlib
import logging
import os
import random
import signal
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import psutil
import ray

from outrider import SamplingParams, StructuredOutputsParams
from tests.support.cluster import Cluster, wait_until
from tests.support.engine import greedy, ids, is_idle, random_prompt, replies

ADDRESSES = ["proposer/0", "sampler", "scheduler", "scorer/0", "scorer/1"]
SPREAD_OUT = {
    "scorer": {"resources": {"score": 1}, "replicas": 2},
    "proposer": {"num_cpus": 1, "labels": {"work": "draft"}},
    "scheduler": {"labels": {"work": "control"}},
    "sampler": {"resources": {"sample": 1}},
    "overlap": True,
    "num_threads": 1,
    "kv_cache_memory_bytes": 50 << 20,
    "freeze_timeout": 6,
}


class ThreeNodes(Cluster):
    """This process may join it while it is open. The head node and the `spare` node have room for a scorer each."""

    def __init__(self):
        self._patches = contextlib.ExitStack()
        super().__init__(num_cpus=1, resources={"score": 1}, labels={"work": "control"})
        self.add_node(resources={"sample": 1}, labels={"work": "draft"})
        self.add_spare()

    def __enter__(self):
        self._patches.enter_context(self.joinable())
        return self

    def __exit__(self, *_):
        super().__exit__()
        self._patches.close()

    def add_spare(self):
        self.spare = self.add_node(resources={"score": 1, "spare": 1})


def mixed_load(length=150):
    """Prompts that share a prefix, with every kind of state that a replay must rebuild."""
    sampled = {"temperature": 0.9, "max_tokens": length, "ignore_eos": True}
    grammar = StructuredOutputsParams(regex=f"([a-m][n-z][0-9]é){{{length // 4}}}")
    params = [
        greedy(max_tokens=length, logprobs=2, prompt_logprobs=1),
        SamplingParams(**sampled, seed=1, n=2, frequency_penalty=0.4, repetition_penalty=1.2, logprobs=0),
        SamplingParams(**sampled, seed=2, stop=["e never"], top_k=20),
        SamplingParams(max_tokens=2 * length, seed=3, presence_penalty=0.5, structured_outputs=grammar),
    ]
    prefix = random_prompt(140)["prompt_token_ids"]
    return [ids([*prefix, 10 + index]) for index in range(len(params))], params


def actors(llm):
    return {actor["address"]: actor for actor in llm.status()["actors"]}


def whole(llm):
    """The actors, once all are there."""
    return wait_until(lambda: list(found := actors(llm)) == ADDRESSES and found, seconds=240)


def strike(cluster, fault, address, present):
    if fault == "remove_node":
        cluster.remove_node(cluster.spare)
        cluster.add_spare()
        return
    for victim in {address, "scheduler"} if fault == "kill_with_scheduler" else {address}:
        with contextlib.suppress(ProcessLookupError):
            os.kill(present[victim]["pid"], signal.SIGSTOP if fault == "freeze" else signal.SIGKILL)


def sabotage(llm, address, action):
    """From now on the scorer's forward pass is this action."""

    def replace_forward(actor):
        actor._host._roles[address]._runner.forward = lambda seqs: action()

    actor = ray.get(
        llm._connection._front.__ray_call__.remote(lambda front: front._supervisor._instances[address].actor)
    )
    ray.get(actor.__ray_call__.remote(replace_forward))


def replies_despite(llm, load, fault):
    """Calls `fault` in the middle of replies, with both scorers busy. Gives the replies of two copies of the load."""
    sampler = whole(llm)["sampler"]["pid"]
    salts = uuid.uuid4().hex, uuid.uuid4().hex  # copies that share no prefix start on different scorers
    generations = [
        llm.input_processor.prepare(prompt | {"cache_salt": salt}, params)
        for prompt, params in zip(*load, strict=True)
        for salt in salts
    ]
    with contextlib.closing(llm.run(generations)) as deltas:
        while not all(generation.output.outputs[0].token_ids for generation in generations[:2]):
            next(deltas)
        os.kill(sampler, signal.SIGSTOP)  # no step can end now
        try:
            assert llm.status()["requests"]["running"] > len(generations) // 2
            fault()
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.kill(sampler, signal.SIGCONT)
        list(deltas)
    outputs = [(generation.output.outputs, generation.output.prompt_logprobs) for generation in generations]
    return outputs[0::2], outputs[1::2]


def await_replacement(llm, address, before):
    wait_until(lambda: actors(llm).get(address) != before[address], seconds=240)
    wait_until(lambda: not psutil.pid_exists(before[address]["pid"]))
    whole(llm)


@contextlib.contextmanager
def under_load(llm, load, expected, num_clients=2, rest=0):
    """Clients repeat the load for as long as the block runs. Every reply must equal that of a run without faults.

    They `rest` for that many seconds between rounds, which leaves the cores to an actor that is loading.
    """
    done = threading.Event()

    def client():
        while not done.is_set():
            assert replies(llm, *load) == expected
            done.wait(rest)

    pool = ThreadPoolExecutor(num_clients)
    clients = [pool.submit(client) for _ in range(num_clients)]
    try:
        wait_until(lambda: llm.status()["requests"]["running"] > 2)
        yield
    finally:
        done.set()
        pool.shutdown(wait=False)
    for future in clients:
        future.result(timeout=120)
    wait_until(lambda: is_idle(llm))


def inflict_at_random(llm, cluster, count, seed):
    """Each fault comes once tokens flow again, so it often meets the recovery from earlier ones."""
    generator, struck = random.Random(seed), set()
    for fault in generator.choices(["kill", "kill_with_scheduler", "freeze", "remove_node"], [12, 3, 3, 1], k=count):
        _await_tokens(llm)
        time.sleep(generator.uniform(0, 1.5))
        present = actors(llm)
        address = generator.choice([address for address, actor in present.items() if actor["pid"] not in struck])
        strike(cluster, fault, address, present)
        struck |= set() if fault == "remove_node" else {present[address]["pid"]}
        logging.info("%s: %s", fault, address)
    whole(llm)


def _await_tokens(llm):
    def num_tokens():
        return llm.status()["totals"]["generation_tokens"]

    for _ in range(3):  # the first change may be a step that was in flight, or a new scheduler's count
        before = num_tokens()
        wait_until(lambda before=before: num_tokens() != before, seconds=240)
