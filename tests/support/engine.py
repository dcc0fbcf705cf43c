"""Ways to run the engine in tests, and drafters that say what a test wants."""

import contextlib
import random
from unittest import mock

from outrider import LLM, SamplingParams
from outrider.conformance.scripted import ScriptedDrafter
from outrider.protocol.messages import Prices
from outrider.sched.draft_budget import DraftBudget

NO_SPECULATION = {"method": "none"}


def local(model, **options):
    return LLM(model, **{"placement": "local", "speculative_config": NO_SPECULATION, "num_threads": 1} | options)


def ids(tokens):
    return {"prompt_token_ids": list(tokens)}


def random_tokens(count, seed=0):
    generator = random.Random(seed)
    return [generator.randrange(2, 300) for _ in range(count)]


def random_prompt(length, seed=0):
    return ids(random_tokens(length, seed))


def greedy(**fields):
    return SamplingParams(**{"temperature": 0, "max_tokens": 40, "ignore_eos": True} | fields)


def replies(llm, prompts, params):
    """All that the promise covers. Logprobs compare as exact floats."""
    outputs = llm.generate(prompts, params, use_tqdm=False)
    return [(output.outputs, output.prompt_logprobs) for output in outputs]


def reply(llm, prompt, params):
    return llm.generate(prompt, params, use_tqdm=False)[0].outputs[0]


def is_idle(llm):
    status = llm.status()
    return not any(status["requests"].values()) and status["cache"]["used_blocks"] == 0


def follow(tokens):
    """The script of a perfect drafter for a known reply. It goes on proposing past the end."""
    return lambda so_far: [tokens[len(so_far)] if len(so_far) < len(tokens) else 7]


@contextlib.contextmanager
def scripted(model, script, size, **options):
    """An engine that always drafts a chain of `size` from `script`."""
    speculation = {"num_speculative_tokens": size, "adaptive": False} | options.pop("speculative_config", {})
    with mock.patch("outrider.actors.proposer.create_drafters", return_value=[ScriptedDrafter(script)]):
        llm = local(model, speculative_config=speculation, **options)
    with llm:
        yield llm


def cheap_drafts():
    """Makes the adaptive budget generous. On tiny models it would rightly stop drafting."""

    def prices(_budget, _num_base_tokens, num_spare_tokens):
        return Prices([0.01] * num_spare_tokens, per_second=1e-6) if num_spare_tokens > 0 else None

    return mock.patch.object(DraftBudget, "prices", prices)
