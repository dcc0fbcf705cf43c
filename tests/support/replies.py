"""Short replies to token lists, in a form that compares bit for bit, and an interruption for them."""

import contextlib
from unittest import mock

from outrider.protocol.messages import SCHEDULER_LOST, Progress
from outrider.sched.request import Request
from tests.support.engine import greedy


def ask(llm, prompts, salt=None, **params):
    prompts = [{"prompt_token_ids": prompt, "cache_salt": salt} for prompt in prompts]
    return llm.generate(prompts, greedy(**{"max_tokens": 12, "logprobs": 2} | params), use_tqdm=False)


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
