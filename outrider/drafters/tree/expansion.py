"""Expands nodes with the drafting model, when a forward pass is expected to gain more tokens than its time costs."""

import itertools
import time
from collections import deque
from typing import NamedTuple

from outrider.drafters.base import MAX_PREFILL_PER_STEP, Drafter
from outrider.drafters.tree.calibration import Calibration
from outrider.drafters.tree.nodes import Node, Tree
from outrider.protocol.messages import DraftBatch

_NUM_RECENT = 12  # expansions from which the next is predicted
_PRIOR_ODDS = (4.0, 0.1)  # of the model's top two tokens, before any expansion
_GAIN_FACTOR = 2.2  # beyond its new nodes, a pass corrects the lookups' acceptance rates and makes deeper ones possible
_MAX_AMORTIZED_STEPS = 64  # a prefill's cost is spread over the steps that its reply may yet take, up to this many
_PROBE_SHARE = 0.005  # of the time, for trying a model that seems not to pay


class Expansion(NamedTuple):
    """One forward pass of the model."""

    nodes: list[tuple[Tree, Node]]
    num_tokens: int  # those of the nodes, and the committed tokens that it must first catch up on


class Expander:
    def __init__(self, model: Drafter, calibration: Calibration) -> None:
        assert model.costs and calibration.model_source is not None
        self.model, self._costs = model, model.costs
        self._calibration, self._source = calibration, calibration.model_source
        # The odds of the model's top two tokens in recent expansions, by request and over all requests. They are
        # stored without `calibration.model_odds_factor`, so that they follow what has been learned since.
        self._recent_odds: dict[int, deque[tuple[float, ...]]] = {}
        self._recent_odds_overall: deque[tuple[float, ...]] = deque([_PRIOR_ODDS], _NUM_RECENT)
        self.note_pass()

    def note_pass(self) -> None:
        self._last_pass_time = time.monotonic()

    def forget(self, key: int) -> None:
        self._recent_odds.pop(key, None)

    def admit(self, trees: list[Tree]) -> dict[Tree, int]:
        """The trees that the model serves in this step, each with its uncomputed tokens. Short prefills go first."""
        counts = {tree: count for tree in trees if (count := self.model.num_uncomputed(tree.request)) is not None}
        admitted, num_tokens = {}, 0
        for tree, count in sorted(counts.items(), key=lambda item: item[1]):
            if num_tokens < MAX_PREFILL_PER_STEP:
                admitted[tree] = count
                num_tokens += count
        return admitted

    def plan(self, batch: DraftBatch, num_uncomputed: dict[Tree, int], threshold: float) -> Expansion | None:
        """The next pass, if one pays. Gains and prices are in output tokens, and `threshold` is from `rerank`."""
        if not num_uncomputed:
            return None
        seconds, per_second = self._costs.seconds, batch.prices.per_second
        token_price = per_second * (seconds(16) - seconds(1)) / 15  # of each token in the model's pass
        pass_price = per_second * seconds(1) - token_price  # of the pass itself
        if time.monotonic() - self._last_pass_time > seconds(min(num_uncomputed.values())) / _PROBE_SHARE:
            for tree, count in num_uncomputed.items():
                if not tree.root.is_expanded:
                    return Expansion([(tree, tree.root)], num_tokens=count)
        planned: list[tuple[Tree, Node]] = []
        num_tokens, total_gain = 0, 0.0
        for tree, count in num_uncomputed.items():
            nodes, gain = self._nodes_to_expand(batch, tree, threshold, token_price)
            num_prefill = 0 if tree.root.is_expanded else max(0, count - 1)
            amortized_prefill = min(num_prefill, 2 + num_prefill / min(_MAX_AMORTIZED_STEPS, tree.num_tokens_left / 2))
            gain -= token_price * (len(nodes) + amortized_prefill)
            if nodes and (gain > 0 or batch.prices.is_free):
                planned += [(tree, node) for node in nodes]
                num_tokens += len(nodes) + num_prefill
                total_gain += gain
        return Expansion(planned, num_tokens) if planned and total_gain >= pass_price else None

    def run(self, expansion: Expansion) -> list[tuple[Tree, Node]]:
        """Adds the model's tokens to the trees. Returns the new nodes that it sampled for the ratio rule."""
        started = time.monotonic()
        proposals = self.model.propose([(tree.request, node.path) for tree, node in expansion.nodes])
        self.note_pass()
        if expansion.num_tokens <= 2 * len(expansion.nodes):  # a prefill says little about the time of a decode pass
            self._costs.observe(expansion.num_tokens, self._last_pass_time - started)
        sampled = []
        for (tree, node), proposal in zip(expansion.nodes, proposals, strict=True):
            node.is_expanded = True
            if not proposal:
                continue
            tree.model_proposals[node.path] = proposal
            tree.add_children(node, {self._source: proposal})
            top = [node.children[draft_token.token] for draft_token in proposal[:2]]
            odds = tuple(child.odds / self._calibration.model_odds_factor for child in top)
            self._recent_odds.setdefault(tree.request.key, self._recent_odds_overall.copy()).append(odds)
            self._recent_odds_overall.append(odds)
            if top[0].support:
                top[0].value = node.value * top[0].acceptance_rate
                sampled.append((tree, top[0]))
        return sampled

    def _nodes_to_expand(
        self, batch: DraftBatch, tree: Tree, threshold: float, token_price: float
    ) -> tuple[list[Node], float]:
        """Also returns the tokens that they are expected to gain, if the model does as in its recent expansions."""
        unexpanded = [node for node in (tree.root, *tree.chosen) if not node.is_expanded and tree.can_extend(node)]
        candidates = [node for node in unexpanded if node.path not in tree.model_proposals]  # or drafted ahead
        if batch.prices.is_free:
            return unexpanded if candidates else [], 0.0
        if len(tree.chosen) == batch.max_size:  # a new node must displace one of this tree's own
            threshold = max(threshold, tree.chosen[-1].value)
        recent = self._recent_odds.get(tree.request.key) or self._recent_odds_overall
        odds_against = 1 / self._calibration.model_odds_factor
        rates = sorted((odds / (odds + odds_against) for odds in itertools.chain(*recent)), reverse=True)
        needed: set[Node] = set()
        total_gain = 0.0
        for node in candidates:
            # The value that its children leave to new ones. Squared, as the model still helps where lookup is unsure.
            value_left = node.value * (1 - sum(child.acceptance_rate**2 for child in node.children.values()))
            gains = itertools.takewhile(lambda gain: gain > 0, (value_left * rate - threshold for rate in rates))
            if (gain := _GAIN_FACTOR * sum(gains) / len(recent)) > token_price:
                total_gain += gain
                ancestor: Node | None = node  # the model must also compute those of its ancestors that lookup added
                while ancestor and ancestor not in needed:
                    needed.add(ancestor)
                    ancestor = ancestor.parent
        return [node for node in unexpanded if node in needed], total_gain
