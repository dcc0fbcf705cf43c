"""Holds a head that drafts in a real engine to its equations, and the engine's replies to plain decoding."""

import contextlib
from unittest import mock

import msgspec
import numpy as np
import torch

from outrider.drafters.from_logits import propose_from_logits
from outrider.executor.loader import load_head_runner
from outrider.sampling.sample import MISSING_LOGIT
from tests.support.engine import cheap_drafts, greedy, local, replies


def favouring(**fields):
    """Three tokens and shared noise, under which a random head is right about half of the time."""
    options = {"temperature": 1.5, "seed": 1, "logit_bias": dict.fromkeys((5, 7, 9), 40), "logprobs": 1}
    return greedy(**options | {"max_tokens": 14} | fields)


@contextlib.contextmanager
def observed(**changes):
    """Heads run unquantized, with these `changes` to their spec. Gives each tree node, with its logits."""
    seen = []

    def load(spec, *rest):
        return load_head_runner(msgspec.structs.replace(spec, quantization=None, **changes), *rest)

    def note(nodes, logits, vocab_size):
        rows = torch.tensor(np.array(logits))
        seen.extend((list(request.tokens), path, row) for (request, path), row in zip(nodes, rows, strict=True))
        return propose_from_logits(nodes, logits, vocab_size)

    with (
        mock.patch("outrider.actors.proposer.load_head_runner", load),
        mock.patch("outrider.drafters.learned.drafter.propose_from_logits", note),
        cheap_drafts(),
    ):
        yield seen


def assert_follows_equations(seen, head):
    assert seen
    for tokens, path, logits in seen:
        expected = head.logits(tokens, path)
        scale = expected[expected.isfinite()].std()
        torch.testing.assert_close(logits, expected.nan_to_num(MISSING_LOGIT), rtol=0, atol=0.02 * scale)


def draft_and_check(model, head, method, prompts, params, speculation=(), **options):
    """Returns the tree nodes that the draft head computed, and the engine's last status."""
    with local(model, **options) as plain:
        expected = replies(plain, prompts, params)
    drafting = {"model": head.folder, "method": method, "num_speculative_tokens": 5} | dict(speculation)
    with observed() as seen, local(model, speculative_config=drafting, **options) as llm:
        assert replies(llm, prompts, params) == expected
        status = llm.status()
    assert_follows_equations(seen, head)
    return seen, status
