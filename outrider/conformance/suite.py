"""The checks. All but `real_sizes` take a few dozen passes of a tiny model, so that an interpreter can run them."""

import functools
import importlib.util
import re
from collections.abc import Callable
from typing import Any

import torch

from outrider.client.handle import Handle
from outrider.conformance import heads, tiny
from outrider.conformance.scripted import scripted_engine
from outrider.conformance.subject import (
    Case,
    NotApplicableError,
    Subject,
    ask,
    case,
    expect,
    expect_hf,
    expect_near,
    tolerance_of,
)
from outrider.devices import HOST
from outrider.devices.family import Feature
from outrider.llm import LLM
from outrider.structured_outputs import StructuredOutputsParams

_PROBE_BYTES = 8 << 20
_PENALTIES = {"repetition_penalty": 1.5, "frequency_penalty": 0.7, "presence_penalty": 0.4}
_TRUNCATED = {"temperature": 0.9, "seed": 1, "top_k": 12, "top_p": 0.9, "min_p": 0.02}
_GREEDY = case(11)
_SAMPLED = case(3, **_TRUNCATED)
# The bias makes a few tokens recur, which gives penalties and lookup something to work on.
_RECURRING = case([5, 6, 7, 5, 6, 7, 5], logit_bias={5: 11.0, 6: 11.0, 7: 11.0}, max_tokens=8, **_PENALTIES)
_MIXED = [_GREEDY, _SAMPLED, _RECURRING]


def _chains(**options: Any) -> dict[str, Any]:
    return {"speculative_config": {"num_speculative_tokens": 3, "adaptive": False} | options}


def _expect_accepted(llm: Handle) -> None:
    expect(llm.status()["speculation"]["accepted_tokens"], "no draft token was accepted")


def greedy(subject: Subject) -> None:
    expect_hf(subject.plain, _GREEDY)
    expect_hf(subject.plain, case(1, logprobs=5))


def prompt_logprobs(subject: Subject) -> None:
    expect_hf(subject.plain, case(7, max_tokens=1, prompt_logprobs=2))


def penalties(subject: Subject) -> None:
    prompt, params = _RECURRING

    def adjust(logits: torch.Tensor, reply: list[int]) -> torch.Tensor:
        for token, bias in (params.logit_bias or {}).items():
            logits[token] += bias
        for token in {*prompt, *reply}:
            logits[token] *= params.repetition_penalty ** (-1 if logits[token] > 0 else 1)
            logits[token] -= params.frequency_penalty * reply.count(token) + params.presence_penalty * (token in reply)
        return logits

    reply = expect_hf(subject.plain, _RECURRING, adjust)
    expect(len(set(reply)) < len(reply), "no token came twice, so the penalties were not tried")


def sampling(subject: Subject) -> None:
    """A seed gives the CPU's reply, or else a drafter on another device would seldom agree."""
    expect_hf(subject.plain, _SAMPLED, rank=_SAMPLED[1].top_k)
    cases = [_SAMPLED, case(3, temperature=1.2, seed=2), case(3, temperature=1.2, seed=3)]
    replies = [output.outputs[0] for output in ask(subject.plain, cases)]
    expect(replies[1].token_ids != replies[2].token_ids, "two seeds gave one reply")
    with subject.engine(device=HOST, dtype="float32", scorer={}, proposer={}) as host:
        for each, reply, expected in zip(cases, replies, ask(host, cases), strict=True):
            expect_near(reply, expected.outputs[0], each, host, tolerance_of(subject.plain))


def batching(subject: Subject) -> None:
    subject.expect_plain(subject.plain, _MIXED)


def chunking(subject: Subject) -> None:
    with subject.engine(max_num_batched_tokens=5) as llm:
        subject.expect_plain(llm, [_GREEDY, _SAMPLED])


def long_prompt(subject: Subject) -> None:
    """It takes several passes and, where the cache is paged, several blocks."""
    block = subject.capabilities.block_size if subject.capabilities.paged else 64
    expect_hf(subject.plain, case(block + 8, max_tokens=3))


def preemption(subject: Subject) -> None:
    """Two requests start in one block each, and there is a further block for only one of them."""
    if not subject.capabilities.paged:
        raise NotApplicableError("a request keeps its cache slot to its end")
    block = subject.capabilities.block_size
    with subject.engine(kv_cache_memory_bytes=_PROBE_BYTES, max_num_seqs=1, enable_prefix_caching=True) as llm:
        block_bytes = _PROBE_BYTES // llm.status()["cache"]["blocks"]
    tight = {"kv_cache_memory_bytes": 3 * block_bytes, "max_model_len": 2 * block, "max_num_batched_tokens": 2 * block}
    with subject.engine(**tight) as llm:
        subject.expect_plain(llm, [case(block - 3, max_tokens=8), case(block - 2, max_tokens=8, **_TRUNCATED)])
        expect(llm.status()["totals"]["preemptions"], "no request was preempted")


def prefix_hits(subject: Subject) -> None:
    block = subject.capabilities.block_size if subject.capabilities.paged else 16
    first = case(block + 2, max_tokens=2)
    with subject.engine(enable_prefix_caching=True, prefix_cache_memory_bytes=_PROBE_BYTES) as llm:
        ask(llm, [first])
        (output,) = subject.expect_plain(llm, [case([*first[0][:-1], 9, 8], max_tokens=3)])
    expect(output.num_cached_tokens >= block or not subject.capabilities.paged, "the shared prefix was computed again")


def drafting(subject: Subject, **speculative_config: Any) -> None:
    with subject.engine(**_chains(**speculative_config)) as llm:
        subject.expect_plain(llm, _MIXED)
        _expect_accepted(llm)


def draft_model(subject: Subject) -> None:
    drafting(subject, method="draft_model", model=subject.model(noise=0.05))


def rollback(subject: Subject, family: str = "llama", **options: Any) -> None:
    """Drafts go wrong after none, one or two tokens, in a batch and after a chunked prompt."""
    with subject.engine(family, **options) as plain:
        reply = expect_hf(plain, _GREEDY)

        def script(so_far: list[int]) -> list[int]:
            return [(reply[len(so_far) % len(reply)] + (len(so_far) in (1, 3))) % tiny.VOCAB_SIZE]

        with scripted_engine(subject.config(family, max_num_batched_tokens=9, **_chains(), **options), script) as llm:
            subject.expect_plain(llm, [_GREEDY, case(2, max_tokens=3)], plain)
            _expect_accepted(llm)


def trees(subject: Subject) -> None:
    _verify_trees(subject, _GREEDY, subject.plain, max_num_batched_tokens=6)


def _verify_trees(subject: Subject, each: Case, plain: LLM, **options: Any) -> None:
    """The right draft token is always the second child, so that every accepted token has to move in the KV cache."""
    reply = subject.plain_reply(each, plain).token_ids

    def script(so_far: list[int]) -> list[int]:
        is_right = so_far == reply[: len(so_far)] != reply
        return [(reply[len(so_far)] + 1) % tiny.VOCAB_SIZE, reply[len(so_far)]] if is_right else []

    with scripted_engine(subject.config(**_chains(num_speculative_tokens=4), **options), script) as llm:
        subject.expect_plain(llm, [each], plain)
        if subject.capabilities.trees:
            _expect_accepted(llm)


def optional(subject: Subject, feature: Feature, family: str = "llama", **options: Any) -> None:
    """The device either refuses the feature by name, or passes `rollback` with it."""
    if not subject.is_refused(feature, lambda: subject.engine(family, **options).close()):
        rollback(subject, family, **options)


def grammar(subject: Subject) -> None:
    if not importlib.util.find_spec("xgrammar"):
        raise NotApplicableError("xgrammar is not installed")
    pattern = "[a-c]{2}-xy-[0-9]"
    constraint = {"structured_outputs": StructuredOutputsParams(regex=pattern), "max_tokens": 12}
    with subject.engine(**_chains()) as llm:
        outputs = subject.expect_plain(llm, [case(4, **constraint), case(5, **constraint, **_TRUNCATED), _GREEDY])
        forced = llm.status()["speculation"]["by_source"].get("grammar", {})
        expect(forced.get("accepted"), "no token that the grammar forces was accepted")
    for output in outputs[:2]:
        expect(re.fullmatch(pattern, output.outputs[0].text), f"{output.outputs[0].text!r} does not match {pattern}")


def real_sizes(subject: Subject) -> None:
    """Kernels split wide matmuls, long texts, large vocabularies and tall batches, which tiny models never have."""
    if subject.family.is_emulated:
        raise NotApplicableError("it is too slow without a card")
    wide: dict[str, Any] = {"family": "llama-wide", "max_model_len": 1280}
    long = case(1150)
    crowd = [case([2 + seed], max_tokens=2, **_TRUNCATED | {"seed": seed}) for seed in range(66)]
    with subject.engine(max_num_batched_tokens=1200, **wide) as plain:
        expect_hf(plain, long)
        expect_hf(plain, _SAMPLED, rank=_SAMPLED[1].top_k)
        with subject.engine(max_num_batched_tokens=100, max_num_seqs=len(crowd) + 1, **wide) as llm:
            subject.expect_plain(llm, [*crowd, long], plain)
        _verify_trees(subject, long, plain, max_num_batched_tokens=100, **wide)


CHECKS: dict[str, Callable[[Subject], None]] = {
    "greedy": greedy,
    "prompt_logprobs": prompt_logprobs,
    "penalties": penalties,
    "sampling": sampling,
    "batching": batching,
    "chunking": chunking,
    "long_prompt": long_prompt,
    "preemption": preemption,
    "prefix_hits": prefix_hits,
    "ngram": functools.partial(drafting, method="ngram"),
    "suffix": functools.partial(drafting, method="suffix"),
    "draft_model": draft_model,
    "hidden_states": heads.hidden_states,
    "heads": heads.heads,
    "rollback": rollback,
    "trees": trees,
    "sliding_window": functools.partial(optional, feature=Feature.SLIDING_WINDOW, family="qwen2"),
    "mamba": functools.partial(optional, feature=Feature.RECURRENT, family="mamba"),
    "mamba2_hybrid": functools.partial(optional, feature=Feature.RECURRENT, family="bamba"),
    "delta_rule_hybrid": functools.partial(optional, feature=Feature.RECURRENT, family="qwen3_next"),
    "int8": functools.partial(optional, feature=Feature.INT8, quantization="int8"),
    "grammar": grammar,
    "real_sizes": real_sizes,
}
