"""The interface of every drafter: given a node of a request's draft tree, propose the tokens that may follow."""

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

Path = tuple[int, ...]  # a tree node: the draft tokens that lead to it from the committed ones
MAX_PREFILL_PER_STEP = 2048  # tokens that a drafter catches up on in one step, while every request waits


class DraftRequestState(CachedRequestState):
    """A request with its own grammar matcher, so that only legal tokens are proposed."""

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
    support: Support | None = None  # the distribution that it was sampled from, under the ratio rule


class Drafter:
    """A drafter without `costs` is a lookup: it takes no time, and is asked about every node.

    One with `costs` is a model: it is asked about many nodes at once, and only where that pays. In each step it is
    asked about a request's root (the empty path) first, and about a node's parent before the node.
    """

    name: str
    costs: PassCosts | None = None
    hidden_state_need: HiddenStateNeed = "none"

    def pair_with(self, vocabulary: Vocabulary) -> None:
        """Called once with the target's vocabulary. Raises `ConfigError` if the two do not fit."""

    def propose(self, nodes: Sequence[tuple[DraftRequestState, Path]]) -> list[list[DraftToken]]:
        """For each node, the tokens that may follow it, most probable first."""
        raise NotImplementedError

    def num_uncomputed(self, request: DraftRequestState) -> int | None:
        """Committed tokens that it must compute before it can propose. None if it cannot draft for this request."""
        return 0

    def first_uncomputed(self, request: DraftRequestState) -> int:
        """For a draft head, the first position whose hidden states it still needs."""
        raise NotImplementedError

    def forget(self, request: DraftRequestState) -> None:
        """The request has ended, and `request` has all its tokens."""

    def close(self) -> None:
        """Releases its device."""
