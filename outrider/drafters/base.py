"""The interface of every drafter: given a place in a request's tree of guesses, guess what follows."""

from collections.abc import Sequence
from concurrent.futures import Future
from typing import NamedTuple

import numpy as np

from outrider.drafters.hidden_states import ReceivedHiddenStates
from outrider.grammar.loader import Grammar
from outrider.grammar.state import GrammarState
from outrider.pass_costs import PassCosts
from outrider.protocol.draft import Support
from outrider.protocol.messages import HiddenStateNeed, NewRequestData
from outrider.sampling.request_state import CachedRequestState
from outrider.text.vocabulary import Vocabulary

Path = tuple[int, ...]  # guessed tokens after the committed ones
MAX_PREFILL_PER_STEP = 2048  # tokens that a drafter catches up on in one step, while every stream waits


class DraftRequestState(CachedRequestState):
    """A stream with its own copy of the request's grammar matcher, so that only legal tokens are guessed."""

    def __init__(self, key: int, new_request: NewRequestData, grammar: Future[Grammar] | None = None) -> None:
        super().__init__(key, new_request)
        self.matcher: GrammarState | None = None
        self.hidden_states = ReceivedHiddenStates()
        self.grammar = grammar
        self._num_matched = new_request.num_prompt_tokens

    def catch_up(self) -> bool:
        """Brings the matcher up to date. False while its grammar is not loaded."""
        if self.grammar is None:
            return True
        if not self.grammar.done() or self.grammar.exception():
            return False
        self.matcher = self.matcher or self.grammar.result().start()
        for token in self.tokens[self._num_matched :]:
            self.matcher.advance(token)
        self._num_matched = len(self.tokens)
        return True

    def mask_after(self, path: Path) -> np.ndarray | None:
        return self.matcher.mask_after(path) if self.matcher else None


class DraftToken(NamedTuple):
    token: int
    confidence: float  # a rough probability; the proposer calibrates it against what is accepted
    support: Support | None = None  # the distribution that it was drawn from, under the ratio rule


class Drafter:
    """A drafter without `costs` is instant, and is asked about every place.

    One with `costs` is asked about many places at once, and only where that pays. It hears of a request's empty
    path first in each step, and of a path's parent before the path.
    """

    name: str
    costs: PassCosts | None = None
    hidden_state_need: HiddenStateNeed = "none"

    def pair_with(self, vocabulary: Vocabulary) -> None:
        """Called once with the target's vocabulary. Raises `ConfigError` if the two do not fit."""

    def propose(self, places: Sequence[tuple[DraftRequestState, Path]]) -> list[list[DraftToken]]:
        raise NotImplementedError

    def num_uncomputed(self, request: DraftRequestState) -> int | None:
        """Committed tokens that it must read before its next guess. None if it cannot draft for this stream."""
        return 0

    def first_uncomputed(self, request: DraftRequestState) -> int:
        """For a drafter that needs features, the first position whose features it must still read."""
        raise NotImplementedError

    def forget(self, request: DraftRequestState) -> None:
        """The request has ended, and `stream` has all its tokens."""

    def close(self) -> None:
        """Gives back its device."""
