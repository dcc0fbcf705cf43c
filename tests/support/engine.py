"""Ways to run the engine in tests, and drafters that say what a test wants."""

import contextlib
import random
from unittest import mock

from outrider import LLM, SamplingParams
from outrider.drafters.base import Drafter, Guess
from outrider.sched.budget import DraftBudget
from outrider.sched.messages import Prices

NO_SPECULATION = {"method": "none"}


def local(model, **options):
    return LLM(model, **{"placement": "local", "speculative_config": NO_SPECULATION, "num_threads": 1} | options)


def ids(tokens):
    return {"prompt_token_ids": list(tokens)}


def random_prompt(length, seed=0):
    generator = random.Random(seed)
    return ids(generator.randrange(2, 300) for _ in range(length))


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


class ScriptedDrafter(Drafter):
    """`script` maps the reply so far, guesses included, to a list of guessed tokens."""

    name = "scripted"

    def __init__(self, script):
        self.script = script

    def guess(self, places):
        so_far = ([*stream.tokens[stream.num_prompt_tokens :], *path] for stream, path in places)
        return [[Guess(token, 0.9) for token in self.script(tokens)] for tokens in so_far]


def follow(tokens):
    """The script of a perfect drafter for a known reply. It goes on guessing past the end."""
    return lambda so_far: [tokens[len(so_far)] if len(so_far) < len(tokens) else 7]


@contextlib.contextmanager
def scripted(model, script, size, **options):
    """An engine that always drafts a chain of `size` from `script`."""
    speculation = {"num_speculative_tokens": size, "adaptive": False} | options.pop("speculative_config", {})
    with mock.patch("outrider.actors.proposer.create_drafters", return_value=[ScriptedDrafter(script)]):
        llm = local(model, speculative_config=speculation, **options)
    with llm:
        yield llm


def cheap_rows():
    """Makes the adaptive budget generous. On tiny models it would rightly stop drafting."""

    def prices(_budget, _num_base_rows, num_spare_rows):
        return Prices([0.01] * num_spare_rows, second=1e-6) if num_spare_rows > 0 else None

    return mock.patch.object(DraftBudget, "prices", prices)
