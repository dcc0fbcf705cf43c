"""Makes an engine in this process verify the drafts that a check wants."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any
from unittest import mock

from outrider.drafters.base import Drafter, Guess
from outrider.sched.budget import DraftBudget
from outrider.sched.messages import Prices

Script = Callable[[list[int]], list[int]]  # from the reply so far, guesses included, to the guessed tokens


class ScriptedDrafter(Drafter):
    name = "scripted"

    def __init__(self, script: Script) -> None:
        self.script = script

    def guess(self, places: Sequence[Any]) -> list[list[Guess]]:
        so_far = ([*stream.tokens[stream.num_prompt_tokens :], *path] for stream, path in places)
        return [[Guess(token, 0.9) for token in self.script(tokens)] for tokens in so_far]


def drafting_from(script: Script) -> contextlib.AbstractContextManager[Any]:
    """For engines that start meanwhile."""
    return mock.patch("outrider.actors.proposer.create_drafters", return_value=[ScriptedDrafter(script)])


def cheap_rows() -> contextlib.AbstractContextManager[Any]:
    """Makes the adaptive budget generous. On tiny models it would rightly stop drafting."""

    def prices(_budget: DraftBudget, _num_base_rows: int, num_spare_rows: int) -> Prices | None:
        return Prices([0.01] * num_spare_rows, second=1e-6) if num_spare_rows > 0 else None

    return mock.patch.object(DraftBudget, "prices", prices)
