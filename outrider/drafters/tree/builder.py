"""Builds the draft trees of all requests in a step, as EAGLE-2 does for one.

A node's value is the probability that it is accepted: the product of the acceptance rates along its path. Reranking
chooses the nodes of highest value, and expansion runs the drafting model on the best of them. Unlike in EAGLE-2, the
two take turns, and neither has a fixed size or depth: each goes on for as long as it gains more tokens than it costs.
"""

from collections.abc import Sequence

from outrider.drafters.base import Drafter, DraftRequestState
from outrider.drafters.tree.calibration import Calibration
from outrider.drafters.tree.expansion import Expander
from outrider.drafters.tree.lookahead import Lookahead, can_draft_ahead
from outrider.drafters.tree.nodes import Node, Tree
from outrider.drafters.tree.reranking import rerank
from outrider.protocol.draft import Draft
from outrider.protocol.messages import DraftBatch


class TreeBuilder:
    """Mixes any number of lookups, which take no time, with at most one model: a draft model or a draft head."""

    def __init__(self, drafters: Sequence[Drafter]) -> None:
        self._drafters = drafters
        self._lookups = {source: drafter for source, drafter in enumerate(drafters) if not drafter.costs}
        model_source = next((source for source, drafter in enumerate(drafters) if drafter.costs), None)
        self._calibration = Calibration(model_source)
        self._expander = None if model_source is None else Expander(drafters[model_source], self._calibration)
        self._trees: dict[int, Tree] = {}  # each request's latest, kept to learn from what is accepted
        self._lookaheads: dict[int, Lookahead] = {}
        self.ahead_hits: list[bool] = []  # for each request of the last batch that was drafted ahead for

    def build(self, batch: DraftBatch, max_depths: dict[DraftRequestState, int]) -> dict[int, Draft]:
        self.ahead_hits = []
        trees = [self._new_tree(request, max_depth, batch.max_size) for request, max_depth in max_depths.items()]
        if self._expander:
            self._expand(self._expander, batch, trees)
        else:
            rerank(batch, trees, sampled=[])
        return {tree.request.key: tree.draft() for tree in trees if tree.chosen}

    def draft_ahead(self) -> bool:
        """One forward pass of the model, for a step that is still to come. False if there is nothing more to do."""
        if not self._expander or not any(each.extend(self._expander.model) for each in self._lookaheads.values()):
            return False
        self._expander.note_pass()
        return True

    def forget(self, request: DraftRequestState) -> None:
        if tree := self._trees.pop(request.key, None):
            tree.calibrate()
        self._lookaheads.pop(request.key, None)
        if self._expander:
            self._expander.forget(request.key)
        for drafter in self._drafters:
            drafter.forget(request)

    def _new_tree(self, request: DraftRequestState, max_depth: int, max_size: int) -> Tree:
        if request.key in self._trees:
            self._trees[request.key].calibrate()
        tree = self._trees[request.key] = Tree(request, max_depth, max_size, self._lookups, self._calibration)
        if lookahead := self._lookaheads.pop(request.key, None):
            tree.model_proposals = lookahead.still_valid()
            self.ahead_hits.append(() in tree.model_proposals)
        return tree

    def _expand(self, expander: Expander, batch: DraftBatch, trees: list[Tree]) -> None:
        num_uncomputed = expander.admit(trees)
        for tree in num_uncomputed:
            tree.is_sampled = tree.request.sampling.by_ratio
        sampled: list[tuple[Tree, Node]] = []
        while True:
            threshold = rerank(batch, trees, sampled)
            if not (expansion := expander.plan(batch, num_uncomputed, threshold)):
                break
            sampled += expander.run(expansion)
        for tree, count in num_uncomputed.items():
            if batch.ahead and can_draft_ahead(tree, count, expander.model):
                self._lookaheads[tree.request.key] = Lookahead(tree)
