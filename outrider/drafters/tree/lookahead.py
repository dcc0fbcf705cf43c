"""Drafting ahead: while a draft is being verified, the draft model expands its most probable continuations."""

import heapq

from outrider.drafters.base import Drafter, DraftToken, Path
from outrider.drafters.tree.nodes import Tree

_NODES_PER_PASS = 4  # few enough to cost about as much as one
_MAX_NODES = 48  # in one step; a recurrent model keeps only so many unverified tokens
_MIN_VALUE = 0.03
_MAX_PREFILL = 128  # tokens; the next batch waits for a forward pass that has begun, so none may be long


def can_draft_ahead(tree: Tree, num_uncomputed: int, model: Drafter) -> bool:
    """A draft head needs the next hidden states, and the ratio rule needs tokens that are sampled afresh."""
    is_quick = tree.root.is_expanded or num_uncomputed <= _MAX_PREFILL
    return is_quick and model.hidden_state_need == "none" and not tree.request.sampling.by_ratio


class Lookahead:
    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        self._num_committed = len(tree.request.tokens)
        self._proposals = dict(tree.model_proposals)
        self._values = {node.path: node.value for node in (tree.root, *tree.chosen)}
        self._expanded: set[Path] = set()  # in this step
        nodes = [tree.root]
        for node in nodes:
            if node.is_expanded:
                self._expanded.add(node.path)
                nodes += node.children.values()
        for path in sorted(self._proposals, key=len):
            self._value_children(path)

    def extend(self, model: Drafter) -> bool:
        """One forward pass over the unexpanded nodes of highest value. False if none is worth it."""
        best = heapq.nlargest(_NODES_PER_PASS, filter(self._is_candidate, self._values), key=self._values.__getitem__)
        paths = sorted({path[:length] for path in best for length in range(len(path) + 1)} - self._expanded, key=len)
        if not paths or len(self._expanded) + len(paths) > _MAX_NODES:
            return False
        self._expanded.update(paths)
        for path, proposal in zip(paths, model.propose([(self._tree.request, path) for path in paths]), strict=True):
            if proposal:
                self._proposals[path] = proposal
                self._value_children(path)
        return True

    def still_valid(self) -> dict[Path, list[DraftToken]]:
        """The proposals that follow the tokens committed since, by their paths from there."""
        committed = tuple(self._tree.request.tokens[self._num_committed :])
        length = len(committed)
        return {path[length:]: proposal for path, proposal in self._proposals.items() if path[:length] == committed}

    def _is_candidate(self, path: Path) -> bool:
        ends_reply = bool(path) and path[-1] in self._tree.request.sampling.stop_token_ids
        is_new = path not in self._proposals and path not in self._expanded
        return is_new and self._values[path] > _MIN_VALUE and len(path) < self._tree.num_tokens_left and not ends_reply

    def _value_children(self, path: Path) -> None:
        for token, confidence, _ in self._proposals[path]:
            self._values.setdefault((*path, token), self._values.get(path, 0.0) * confidence)
