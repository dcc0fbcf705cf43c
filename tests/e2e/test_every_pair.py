"""Every pair of features together, against plain decoding."""

import asyncio
import contextlib
import functools
import os
import signal
import threading

import pytest
from starlette.testclient import TestClient

from outrider import LLM, SamplingParams
from outrider.drafters.spec import LEARNED_METHODS, LOOKUP_METHODS, MODEL_METHODS
from outrider.server.app import create_app
from tests.batch.support import jsonl, results_of, run_job
from tests.support.cluster import Cluster, wait_until
from tests.support.covering import all_pairs, cover, pairs_of
from tests.support.engine import cheap_drafts, ids, is_idle, local, random_prompt
from tests.support.head_layouts import publish
from tests.support.replies import losing_the_scheduler

METHODS = [*LOOKUP_METHODS, *MODEL_METHODS]
# Each with the pages of a KV cache block: plain, learned positions, sliding window, experts, recurrent, hybrid.
KINDS = {"llama": 4, "gpt2": 12, "qwen2": 4, "mixtral": 4, "mamba2": 1, "bamba": 2}
LONG = "0123456789" * 7
CONSTRAINTS = {
    "none": None,
    "regex": {"regex": "([a-c]-[0-2]){22}"},
    "choice": {"choice": [f"x{LONG}", f"y{LONG}"]},
    "grammar": {"grammar": 'root ::= pair{17}\npair ::= "(" [ab] [ab] ")"'},
    "json": {"json": {"properties": {LONG: {"enum": [1, 2]}}, "required": [LONG], "additionalProperties": False}},
}
SAMPLINGS = {
    "greedy": {"temperature": 0},
    "seeded": {"temperature": 1.1},
    "truncated": {"temperature": 0.9, "top_k": 12, "top_p": 0.9, "min_p": 0.02},
    "penalties": {"temperature": 0, "repetition_penalty": 1.2, "frequency_penalty": 0.3, "presence_penalty": 0.3},
    "bias": {"temperature": 1.5, "logit_bias": {5: 20, 7: 20}},
    "stops": {"temperature": 0.8, "stop": ["ZZ"], "stop_token_ids": [163, 224], "min_tokens": 63},
    "samples": {"temperature": 1.0, "n": 2},
}
# Two requests are admitted with two blocks each, and each comes to need four.
NUM_BLOCKS, CROWD = 5, 4


def by_handle(llm, prompts, fields, _folder):
    outputs = llm.generate(list(map(ids, prompts)), SamplingParams(**fields), use_tqdm=False)
    return [_summary([sample]) for output in outputs for sample in output.outputs]


def by_stream(llm, prompts, fields, _folder):
    async def read(prompt):
        deltas = [delta async for delta in llm.astream(ids(prompt), SamplingParams(**fields))]
        return [_summary([each for each in deltas if each.index == index]) for index in range(fields.get("n", 1))]

    async def read_all():
        return [sample for samples in await asyncio.gather(*map(read, prompts)) for sample in samples]

    return asyncio.run(read_all())


def by_http(llm, prompts, fields, _folder):
    body = fields | {"prompt": prompts, "return_token_ids": True}
    return _summaries(TestClient(create_app(llm), "http://localhost").post("/v1/completions", json=body).json())


def by_batch(llm, prompts, fields, folder):
    (folder / "in.jsonl").write_bytes(jsonl(fields | {"prompt": each, "return_token_ids": True} for each in prompts))
    (folder / "out.jsonl").unlink(missing_ok=True)
    run_job(llm, folder / "in.jsonl", folder / "out.jsonl")
    return [
        each
        for result in results_of((folder / "out.jsonl").read_bytes())
        for each in _summaries(result["response"]["body"])
    ]


def _summary(parts):
    tokens = [
        (token, each[token].logprob)
        for part in parts
        for token, each in zip(part.token_ids, part.logprobs, strict=True)
    ]
    return tokens, "".join(part.text for part in parts), parts[-1].finish_reason


def _summaries(reply):
    return [
        (
            list(zip(each["token_ids"], each["logprobs"]["token_logprobs"], strict=True)),
            each["text"],
            each["finish_reason"],
        )
        for each in reply["choices"]
    ]


WAYS = {"handle": by_handle, "stream": by_stream, "http": by_http, "batch": by_batch}
FACTORS = {"method": METHODS, "kind": list(KINDS), "placement": ["local", "fused", "split"], "way": list(WAYS)}
FACTORS |= {"constraint": list(CONSTRAINTS), "sampling": list(SAMPLINGS)}
FACTORS |= {name: [False, True] for name in ("prefix_hit", "preemption", "failover")}
SETUPS = [
    {"method": method, "kind": kind, "placement": {0: "split", 3: "fused"}.get((row - column) % len(KINDS), "local")}
    for row, method in enumerate(METHODS)
    for column, kind in enumerate(KINDS)
]
ONE_REAL_FAILOVER = {"method": "eagle3", "constraint": "none", "way": "stream", "sampling": "seeded"}


def is_quick(case):
    """A real actor takes seconds to load xgrammar or to be replaced, so few do either."""
    if case["placement"] == "local":
        return True
    if case["failover"]:
        return ONE_REAL_FAILOVER.items() <= case.items()
    return case["constraint"] == "none" or case["method"] == "eagle3"


CASES = cover(SETUPS, FACTORS, is_quick, seed=0)
assert set().union(*(pairs_of(case) for cases in CASES for case in cases)) == all_pairs(FACTORS)


@pytest.fixture(scope="module")
def cluster():
    with Cluster() as cluster, cluster.joinable():
        yield cluster


@pytest.fixture(scope="module")
def plain(tiny_model, shared_compiler):
    with contextlib.ExitStack() as stack:
        yield functools.cache(lambda kind: stack.enter_context(local(tiny_model(kind), enable_prefix_caching=False)))


@pytest.mark.parametrize("number", range(len(SETUPS)), ids=["-".join(setup.values()) for setup in SETUPS])
def test_every_pair_equals_plain_decoding(request, tiny_model, plain, tmp_path, number):
    method, kind, placement = SETUPS[number].values()
    model, block_bytes = tiny_model(kind), 8192 * KINDS[kind]
    # Trees where the budget can be made generous, and chains elsewhere.
    drafting = {"method": method, "num_speculative_tokens": 4, "adaptive": placement == "local"}
    if method in LEARNED_METHODS:
        drafting["model"] = publish(tmp_path / "head", model, method).folder
        block_bytes += 64 * (36 if kind == "mamba2" else 72) * (3 if method == "eagle3" else 1)
    elif method == "draft_model":
        drafting["model"] = tiny_model(kind, noise=0.03)
    options = {"max_model_len": 128, "kv_cache_memory_bytes": NUM_BLOCKS * block_bytes, "num_threads": 1}
    if placement != "local":
        options["address"] = request.getfixturevalue("cluster").address
    with cheap_drafts(), LLM(model, placement=placement, speculative_config=drafting, **options) as llm:
        assert llm.status()["cache"]["blocks"] == NUM_BLOCKS
        for index, case in enumerate(CASES[number]):
            check(case, llm, plain(kind), tmp_path, seed=100 * number + 10 * index)
        wait_until(lambda: is_idle(llm))


def check(case, llm, plain, folder, seed):
    prompts = [random_prompt(42, seed + each)["prompt_token_ids"] for each in range(CROWD if case["preemption"] else 1)]
    fields = {"max_tokens": 66, "seed": seed, "logprobs": 0} | SAMPLINGS[case["sampling"]]
    constraint = CONSTRAINTS[case["constraint"]]
    fields |= {"structured_outputs": constraint} if constraint else {"ignore_eos": True}
    expected = by_handle(plain, prompts, fields, folder)
    if case["prefix_hit"]:
        by_handle(llm, prompts[:1], {"max_tokens": 2, "logprobs": 0}, folder)
    before, fault = llm.status(), interrupting if case["placement"] == "local" else killing_the_scorer
    with fault(llm) if case["failover"] else contextlib.nullcontext():
        assert WAYS[case["way"]](llm, prompts, fields, folder) == expected, case
    after = llm.status()

    def growth(*keys):
        first, last = (functools.reduce(lambda part, key: part.get(key, {}), keys, each) for each in (before, after))
        return (last or 0) - (first or 0)

    if case["placement"] == "local" or not case["failover"]:  # or else the cache may be gone
        assert not case["prefix_hit"] or growth("totals", "prefix_cache_hits"), case
        assert not case["preemption"] or growth("totals", "preemptions"), case
    sources = [case["method"]] + ["ngram"] * (case["method"] == "suffix") + ["grammar"] * bool(constraint)
    assert any(growth("speculation", "by_source", source, "drafted") for source in sources), case


@contextlib.contextmanager
def interrupting(_llm):
    with losing_the_scheduler(after_tokens=57) as losses:  # later than any preemption
        yield
    assert losses


@contextlib.contextmanager
def killing_the_scorer(llm):
    """It is frozen first, so that requests are surely waiting on it when it dies."""
    [pid] = (actor["pid"] for actor in llm.status()["actors"] if actor["role"] == "scorer")
    os.kill(pid, signal.SIGSTOP)
    killer = threading.Timer(0.5, os.kill, (pid, signal.SIGKILL))
    killer.start()
    yield
    killer.join()
