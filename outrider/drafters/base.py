"""The interface of every drafter: given a place in a request's tree of guesses, guess what follows."""

from collections.abc import Sequence
from concurrent.futures import Future
from typing import NamedTuple

import numpy as np

from outrider.drafters.features import FeatureRows
from outrider.models.stream import Stream
from outrider.sched.costs import PassCosts
from outrider.sched.draft import Support
from outrider.sched.grammar.loader import Grammar
from outrider.sched.grammar.state import GrammarState
from outrider.sched.messages import FeatureNeed, Join
from outrider.sched.vocabulary import Vocabulary

Path = tuple[int, ...]  # guessed tokens after the committed ones
MAX_READ_PER_STEP = 2048  # tokens that a drafter catches up on in one step, while every stream waits


class DraftStream(Stream):
    """A stream with its own copy of the request's grammar matcher, so that only legal tokens are guessed."""

    def __init__(self, key: int, join: Join, grammar: Future[Grammar] | None = None) -> None:
        super().__init__(key, join)
        self.matcher: GrammarState | None = None
        self.features = FeatureRows()
        self.grammar = grammar
        self._num_matched = join.num_prompt_tokens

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


class Guess(NamedTuple):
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
    feature_need: FeatureNeed = "none"

    def pair_with(self, vocabulary: Vocabulary) -> None:
        """Called once with the target's vocabulary. Raises `ConfigError` if the two do not fit."""

    def guess(self, places: Sequence[tuple[DraftStream, Path]]) -> list[list[Guess]]:
        raise NotImplementedError

    def num_unread(self, stream: DraftStream) -> int | None:
        """Committed tokens that it must read before its next guess. None if it cannot draft for this stream."""
        return 0

    def first_unread(self, stream: DraftStream) -> int:
        """For a drafter that needs features, the first position whose features it must still read."""
        raise NotImplementedError

    def forget(self, stream: DraftStream) -> None:
        """The request has ended, and `stream` has all its tokens."""

    def close(self) -> None:
        """Gives back its device."""
