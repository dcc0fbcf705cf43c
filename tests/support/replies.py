"""Seeded prompts, and replies in a form that compares bit for bit."""

import contextlib
import random
from unittest import mock

from outrider import LLM, SamplingParams
from outrider.sched.messages import SCHEDULER_LOST, Progress
from outrider.sched.request import Request
from tests.support.tiny import VOCAB_SIZE

BLOCK = 32


def random_tokens(count, seed=0):
    return random.Random(seed).choices(range(2, VOCAB_SIZE), k=count)


def local(folder, draft=None, **options):
    options = {"max_model_len": 512, "num_threads": 1} | options
    return LLM(folder, placement="local", speculative_config=draft or {"method": "none"}, **options)


def ask(llm, prompts, salt=None, **params):
    params = {"temperature": 0, "max_tokens": 12, "ignore_eos": True, "logprobs": 2} | params
    prompts = [{"prompt_token_ids": prompt, "cache_salt": salt} for prompt in prompts]
    return llm.generate(prompts, SamplingParams(**params))


def bits(outputs):
    return [(list(reply.token_ids), reply.logprobs) for output in outputs for reply in output.outputs]


@contextlib.contextmanager
def losing_the_scheduler(after_tokens):
    """In a local service, each request is once interrupted as it is when a scheduler dies."""
    commit, losses = Request.commit, []

    def interrupt(request, *arguments, **options):
        if request.spec.reply or request.num_output_tokens < after_tokens:
            return commit(request, *arguments, **options)
        losses.append(request.key)
        request.finish_reason, request.failure = "error", SCHEDULER_LOST
        return Progress(request.spec.id)

    with mock.patch.object(Request, "commit", interrupt):
        yield losses
