"""The device under test: its engines, and how near its replies must be to each other and to the HF model."""

import contextlib
import functools
import random
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from outrider.client.handle import Handle
from outrider.cluster.plan import make_plan
from outrider.config import Config
from outrider.conformance import tiny
from outrider.devices import FAMILIES
from outrider.devices.family import Feature
from outrider.errors import OutriderError
from outrider.executor.loader import load_runner
from outrider.llm import LLM
from outrider.outputs import CompletionOutput, RequestOutput, TokenLogprobs
from outrider.protocol.messages import Capabilities
from outrider.sampling_params import SamplingParams

_CONTEXT = 320
_OVERRIDES: dict[str, dict[str, Any]] = {  # by family, or family-variant
    "llama-wide": {"hidden_size": 1024, "intermediate_size": 2816, "num_attention_heads": 8, "head_dim": 128}
    | {"vocab_size": 17000, "max_position_embeddings": 2048, "initializer_range": 0.04},  # the same spread of logits
    "qwen3_next": {"num_experts_per_tok": 3},  # all of them, since rounding could change a choice
    "bamba": {"mamba_n_groups": 1},  # older transformers normalize over several groups at once
}
# In logits, whose spread is about 1.3 in the tiny models. A missed mask or position costs several times the second.
_FLOAT32_TOLERANCE, _ROUNDED_TOLERANCE = 2e-3, 0.3

Case = tuple[list[int], SamplingParams]
Adjust = Callable[[torch.Tensor, list[int]], torch.Tensor]  # from a position's logits and the reply before it


class NonconformityError(Exception):
    """A check failed."""


class NotApplicableError(Exception):
    """A check has nothing to try on this device or machine."""


def expect(condition: object, otherwise: str) -> None:
    if not condition:
        raise NonconformityError(otherwise)


def case(prompt: int | list[int], **fields: Any) -> Case:
    """A short greedy request with logprobs. A number stands for a random prompt of that length."""
    if isinstance(prompt, int):
        prompt = random.Random(prompt).choices(range(2, tiny.VOCAB_SIZE), k=prompt)
    defaults = {"temperature": 0, "max_tokens": 6, "ignore_eos": True, "logprobs": 2}
    return prompt, SamplingParams.model_validate(defaults | fields)


def ask(llm: Handle, cases: Sequence[Case]) -> list[RequestOutput]:
    prompts, params = [{"prompt_token_ids": prompt} for prompt, _ in cases], [params for _, params in cases]
    outputs = llm.generate(prompts, params, use_tqdm=False)
    for output in outputs:
        if error := output.outputs[0].error:
            raise error.to_error()
    return outputs


class Subject(contextlib.AbstractContextManager["Subject"]):
    """One family at one precision. `options` go to every engine. Models are made in `folder`."""

    def __init__(self, device: str, dtype: str, folder: Path, **options: Any) -> None:
        self.device, self.dtype, self.family = device, dtype, FAMILIES[device]
        self.num_refusals = 0
        self._folder = folder
        self._options = options
        self._models: dict[tuple[str, float], str] = {}
        self._plain_replies: dict[str, CompletionOutput] = {}
        self._engines = contextlib.ExitStack()

    def __exit__(self, *_: object) -> None:
        self._engines.close()

    def model(self, family: str = "llama", noise: float = 0.0) -> str:
        if (family, noise) not in self._models:
            folder = self._folder / f"{family}-{self.dtype}-{noise}"
            self._models[family, noise] = tiny.save_model(
                folder, family.partition("-")[0], self.dtype, noise=noise, **_OVERRIDES.get(family, {})
            )
        return self._models[family, noise]

    def config(self, family: str = "llama", **options: Any) -> Config:
        small = {"max_model_len": _CONTEXT, "max_num_seqs": 4, "max_num_batched_tokens": 32, "num_threads": 1}
        plain = {"speculative_config": {"method": "none"}, "enable_prefix_caching": False, "placement": "local"}
        return Config.of(model=self.model(family), **small | plain | {"device": self.device} | self._options | options)

    def engine(self, family: str = "llama", **options: Any) -> LLM:
        return LLM(self.config(family, **options))

    @functools.cached_property
    def plain(self) -> LLM:
        """It neither drafts nor reuses prefixes."""
        return self._engines.enter_context(self.engine())

    @functools.cached_property
    def capabilities(self) -> Capabilities:
        with contextlib.closing(load_runner(make_plan(self.config()).target)) as runner:
            return runner.capabilities

    def is_refused(self, feature: Feature, attempt: Callable[[], object]) -> bool:
        """Whether the family lacks the feature. If so, the attempt must end in the loader's refusal."""
        if feature not in self.family.lacks:
            return False
        try:
            attempt()
        except OutriderError as error:
            expect(feature in str(error), f"it failed for another reason than {feature}: {error}")
            self.num_refusals += 1
            return True
        raise NonconformityError(f"the family declares that it lacks {feature}, yet does not refuse it")

    def expect_plain(self, llm: Handle, cases: Sequence[Case], plain: LLM | None = None) -> list[RequestOutput]:
        """Sent together, the requests get the replies that each gets alone from a plain engine."""
        outputs = ask(llm, cases)
        for each, output in zip(cases, outputs, strict=True):
            expected = self.plain_reply(each, plain or self.plain)
            if self.capabilities.is_invariant:
                got = output.outputs[0]
                expect(got.token_ids == expected.token_ids, f"{got.token_ids} is not the plain {expected.token_ids}")
                expect(got.logprobs == expected.logprobs, "the logprobs differ from the plain ones in their bits")
            else:
                expect_near(output.outputs[0], expected, each, plain or self.plain, tolerance_of(llm))
        return outputs

    def plain_reply(self, each: Case, plain: LLM) -> CompletionOutput:
        if (key := repr((plain.info.config, each))) not in self._plain_replies:
            self._plain_replies[key] = ask(plain, [each])[0].outputs[0]
        return self._plain_replies[key]


def tolerance_of(llm: Handle) -> float:
    is_float32 = "float32" in llm.status()["numeric_class"].split("/")
    return _FLOAT32_TOLERANCE if is_float32 else _ROUNDED_TOLERANCE


def expect_near(got: CompletionOutput, expected: CompletionOutput, each: Case, source: LLM, tolerance: float) -> None:
    """The replies may part only at a near-tie, which is where a small bias makes `source` choose the other token."""
    prompt, params = each
    bias = params.logit_bias or {}

    def is_reached(tokens: list[int], token: int, change: float) -> bool:
        nudge = {"logit_bias": bias | {token: bias.get(token, 0) + change}, "max_tokens": len(tokens)}
        return ask(source, [(prompt, params.model_copy(update=nudge))])[0].outputs[0].token_ids == tokens

    for index, (token, other) in enumerate(zip(got.token_ids, expected.token_ids, strict=False)):
        if token != other:
            # A bias acts at every position, so either one may upset an earlier near-tie.
            so_far = got.token_ids[: index + 1]
            is_tie = is_reached(so_far, token, tolerance) or is_reached(so_far, other, -tolerance)
            expect(is_tie, f"{got.token_ids} leaves {expected.token_ids} where there is no near-tie")
            return
        assert got.logprobs and expected.logprobs
        distance = abs(got.logprobs[index][token].logprob - expected.logprobs[index][token].logprob)
        expect(distance <= tolerance, f"the logprob of token {index} is off by {distance:.2g}")
    expect(got.token_ids == expected.token_ids, f"{got.token_ids} is not as long as {expected.token_ids}")


def expect_hf(llm: Handle, each: Case, adjust: Adjust = lambda logits, _: logits, rank: int = 1) -> list[int]:
    """Each token is among the `rank` best of the HF model in float32, and the logprobs are its own."""
    (output,), prompt, tolerance = ask(llm, [each]), each[0], tolerance_of(llm)
    reply = output.outputs[0]
    logits = tiny.hf_logits(tiny.load_hf_model(llm.info.config["model"]), prompt + reply.token_ids)
    assert reply.logprobs
    for index, token in enumerate(reply.token_ids):
        row = logits[len(prompt) - 1 + index]
        _expect_logprobs(reply.logprobs[index], row, each[1].logprobs or 0, tolerance)
        scores = adjust(row.clone(), reply.token_ids[:index])
        gap = float(scores.topk(rank).values[-1] - scores[token])
        expect(gap <= tolerance, f"token {index} is {token}, which the HF model put {gap:.2g} too low to choose")
    if (count := each[1].prompt_logprobs) is not None:
        expect(len(output.prompt_logprobs or ()) == len(prompt), "some of the prompt's logprobs are missing")
        for row, logprobs in zip(logits, (output.prompt_logprobs or [])[1:], strict=False):
            _expect_logprobs(logprobs or {}, row, count, tolerance)
    return reply.token_ids


def _expect_logprobs(logprobs: TokenLogprobs, logits: torch.Tensor, count: int, tolerance: float) -> None:
    expected = logits.log_softmax(0)
    expect(len(logprobs) >= max(1, count), f"there are {len(logprobs)} logprobs where {count} were asked for")
    for token, entry in logprobs.items():
        at_rank = expected.topk(entry.rank).values[-1]
        distance = max(abs(entry.logprob - float(value)) for value in (expected[token], at_rank))
        expect(distance <= tolerance, f"a logprob or its rank is {distance:.2g} from that of the HF model")
