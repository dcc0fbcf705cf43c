"""A scorer in two processes, through the public handle."""

import os
import signal
import subprocess
import sys

import psutil
import pytest

from outrider import LLM, SamplingParams
from outrider.errors import ConfigError, ServiceError
from tests.support.cluster import is_alive, kill_tree, wait_until
from tests.support.engine import NO_SPECULATION, cheap_drafts, greedy, local, random_prompt, replies, reply
from tests.support.tiny import hf_greedy, load_hf_model

TWO = {"tensor_parallel_size": 2, "dtype": "float32"}
PROMPTS = [random_prompt(length, seed) for seed, length in enumerate((3, 21, 70))]


def rank_workers(pid=None):
    alive = filter(is_alive, psutil.Process(pid).children())
    return [child for child in alive if "outrider.executor.rank_worker" in child.cmdline()]


@pytest.fixture(scope="module")
def sharded(tiny_model):
    with local(tiny_model(), **TWO) as llm:
        yield llm


def test_two_ranks_give_the_greedy_tokens_of_one_and_of_transformers(sharded, tiny_model):
    reference = load_hf_model(tiny_model())
    with local(tiny_model(), dtype="float32") as whole:
        for prompt in PROMPTS:
            expected = hf_greedy(reference, prompt["prompt_token_ids"], 24)
            for llm in (sharded, whole):
                assert list(reply(llm, prompt, greedy(max_tokens=24)).token_ids) == expected
        assert sharded.status()["numeric_class"] != whole.status()["numeric_class"]
        assert sharded.info.fingerprint != whole.info.fingerprint


def test_a_second_group_with_drafters_and_other_batches_gives_the_same_bits(sharded, tiny_model):
    params = [greedy(max_tokens=24, logprobs=3), *[SamplingParams(seed=5, max_tokens=24, logprobs=3)] * 2]
    speculation = {"model": tiny_model(noise=0.1)}  # with lookup mixed in, and trees
    with (
        cheap_drafts(),
        local(tiny_model(), **TWO, speculative_config=speculation, max_num_batched_tokens=37) as drafted,
    ):
        alone = [replies(sharded, prompt, each)[0] for prompt, each in zip(PROMPTS, params, strict=True)]
        assert replies(drafted, PROMPTS, params) == alone
        drafts = drafted.status()["speculation"]
        assert 0 < drafts["accepted_tokens"] < drafts["draft_tokens"]
        assert len(rank_workers()) == 2
    assert len(rank_workers()) == 1


def test_ranks_listen_on_loopback_alone(sharded):
    addresses = {connection.laddr.ip for connection in rank_workers()[0].net_connections("inet")}
    assert addresses == {"127.0.0.1"}


def test_a_killed_rank_ends_its_group_with_a_clear_error(tiny_model):
    others = set(rank_workers())
    with local(tiny_model(num_key_value_heads=3), tensor_parallel_size=3) as llm:
        group = set(rank_workers()) - others
        assert len(group) == 2
        with pytest.raises(ServiceError, match=r"rank \d was killed by signal 9"):
            for index, _ in enumerate(llm.stream(PROMPTS[0], greedy(max_tokens=500))):
                if index == 0:
                    next(iter(group)).kill()
        assert not any(worker.is_running() for worker in group)


def test_on_ray_the_group_is_replaced_as_one_and_the_reply_goes_on(sharded, tiny_model):
    params = SamplingParams(seed=3, max_tokens=300, ignore_eos=True)

    def scorer_pid():
        return next(actor["pid"] for actor in llm.status()["actors"] if actor["role"] == "scorer")

    with LLM(tiny_model(), **TWO, num_threads=1, speculative_config=NO_SPECULATION) as llm:
        driver, tokens = psutil.Process(scorer_pid()), []
        (worker,) = rank_workers(driver.pid)
        for delta in llm.stream(PROMPTS[1], params):
            if not tokens:
                worker.kill()
            tokens += delta.token_ids
        assert tokens == list(reply(sharded, PROMPTS[1], params).token_ids)
        wait_until(lambda: not is_alive(driver))
        (replacement,) = rank_workers(scorer_pid())
    wait_until(lambda: not is_alive(replacement))


def test_a_rank_outlives_ctrl_c_but_not_its_driver(tiny_model):
    program = """
import signal, sys, outrider
llm = outrider.LLM(sys.argv[1], placement="local", tensor_parallel_size=2)
signal.signal(signal.SIGINT, lambda *_: None)
print(flush=True)
input()
llm.generate("hi", outrider.SamplingParams(max_tokens=2), use_tqdm=False)
print("served", flush=True)
input()
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", program, tiny_model()], start_new_session=True, **pipes) as driver:
        try:
            driver.stdout.readline()
            (worker,) = rank_workers(driver.pid)
            os.killpg(driver.pid, signal.SIGINT)  # as a terminal does
            print(file=driver.stdin, flush=True)
            assert driver.stdout.readline() == "served\n"
            driver.kill()
            wait_until(lambda: not is_alive(worker))
        finally:
            kill_tree(driver.pid)


@pytest.mark.parametrize(
    ("family", "size", "reason"),
    [
        ("llama", 4, "llama model has num_attention_heads = 6"),
        ("llama", 3, "llama model has num_key_value_heads = 2"),
        ("gpt2", 2, "gpt2 model has no tensor-parallel plan"),
    ],
)
def test_a_model_that_cannot_be_split_is_refused_by_name(tiny_model, family, size, reason):
    with pytest.raises(ConfigError, match=reason):
        local(tiny_model(family), tensor_parallel_size=size)
