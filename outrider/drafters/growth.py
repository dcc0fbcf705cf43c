"""Grows every request's draft at once, spending rows and drafter time where they are likeliest to pay."""

import heapq
import itertools
import time
from collections import deque
from collections.abc import Sequence

from outrider.drafters.ahead import Lookahead
from outrider.drafters.base import MAX_PREFILL_PER_STEP, Drafter, DraftRequestState
from outrider.drafters.calibration import Calibration
from outrider.drafters.tree import Node, Tree
from outrider.protocol.draft import Draft
from outrider.protocol.messages import DraftBatch

_MIN_CHANCE = 0.02
_NUM_RECENT = 12
_OPTIMISM = 2.2  # a pass also corrects the lookups' hit rates, and opens the way for further passes
_HOPEFUL = (4.0, 0.1)  # the odds of a model's first and second guess, until it has a record
_MAX_READING_STEPS = 64  # unread tokens are paid for over the steps that a reply may yet take, up to this many
_MAX_READ_AHEAD = 128  # tokens
_PROBE_SHARE = 0.005  # of the time, for trying a model that seems not to pay


class TreeBuilder:
    """Mixes any number of instant drafters with at most one costly one, the model."""

    def __init__(self, drafters: Sequence[Drafter]) -> None:
        self._drafters = drafters
        self._instant = [(index, drafter) for index, drafter in enumerate(drafters) if not drafter.costs]
        self._model_index = next((index for index, drafter in enumerate(drafters) if drafter.costs), None)
        self._calibration = Calibration(self._model_index)
        self._trees: dict[int, Tree] = {}
        # The odds of the model's best two guesses at recent places, by request and over all of them.
        # They are kept divided by the trust in it, so that they follow what has been learned since.
        self._recent: dict[int, deque[tuple[float, ...]]] = {}
        self._recent_overall: deque[tuple[float, ...]] = deque([_HOPEFUL], _NUM_RECENT)
        self._last_modelled = time.monotonic()
        self._lookaheads: dict[int, Lookahead] = {}
        self.ahead_hits: list[bool] = []  # for the last call's requests that were drafted ahead for

    @property
    def _model(self) -> Drafter:
        assert self._model_index is not None
        return self._drafters[self._model_index]

    def grow(self, call: DraftBatch, requests: dict[DraftRequestState, int]) -> dict[int, Draft]:
        """`streams` has the greatest depth of each draft."""
        trees, self.ahead_hits = [], []
        for request, max_depth in requests.items():
            if request.key in self._trees:
                self._trees[request.key].learn()
            self._trees[request.key] = Tree(request, max_depth, call.max_size, self._calibration)
            trees.append(self._trees[request.key])
            if lookahead := self._lookaheads.pop(request.key, None):
                trees[-1].model_guesses = lookahead.still_valid()
                self.ahead_hits.append(() in trees[-1].model_guesses)
        unread = self._readable(trees)
        drawn: list[tuple[Tree, Node]] = []
        while True:
            bar = self._select(call, trees, drawn, unread)
            places, num_rows = self._worth_modelling(call, unread, bar)
            if not places:
                if call.ahead:
                    self._look_ahead(unread)
                return {tree.request.key: tree.draft() for tree in trees if tree.chosen}
            drawn += self._ask_model(places, num_rows)

    def draft_ahead(self) -> bool:
        """One pass of the model, for a step that is still to come. False if there is nothing more to do."""
        lookaheads = self._lookaheads.values()
        if not any(lookahead.extend(self._model) for lookahead in lookaheads):
            return False
        self._last_modelled = time.monotonic()
        return True

    def forget(self, request: DraftRequestState) -> None:
        if tree := self._trees.pop(request.key, None):
            tree.learn()
        self._recent.pop(request.key, None)
        self._lookaheads.pop(request.key, None)
        for drafter in self._drafters:
            drafter.forget(request)

    def _look_ahead(self, unread: dict[Tree, int]) -> None:
        if not unread or self._model.hidden_state_need != "none":  # a head's next guesses need the next verdict
            return
        for tree, num_uncomputed in unread.items():
            # The next call waits for a pass that has begun, so none may have a long prompt to read.
            if not tree.request.sampling.by_ratio and (tree.root.modelled or num_uncomputed <= _MAX_READ_AHEAD):
                self._lookaheads[tree.request.key] = Lookahead(tree)

    def _readable(self, trees: list[Tree]) -> dict[Tree, int]:
        """The trees that the model can serve in this step, with the tokens that it must read for each."""
        unread: dict[Tree, int] = {}
        if self._model_index is not None:
            for tree in trees:
                if (count := self._model.num_uncomputed(tree.request)) is not None:
                    unread[tree] = count
        ordered = sorted(unread, key=unread.__getitem__)
        before = itertools.accumulate((unread[tree] for tree in ordered), initial=0)
        return {
            tree: unread[tree] for tree, total in zip(ordered, before, strict=False) if total < MAX_PREFILL_PER_STEP
        }

    def _select(
        self, call: DraftBatch, trees: list[Tree], drawn: list[tuple[Tree, Node]], modelled: dict[Tree, int]
    ) -> float:
        """Chooses the likeliest guesses that are worth their rows. Returns the chance that a new one must beat."""
        prices, order = call.prices.per_token, itertools.count()
        floor = -1.0 if call.prices.is_free else _MIN_CHANCE
        candidates: list[tuple[float, int, Tree, Node]] = []

        def offer_children(tree: Tree, node: Node) -> None:
            if not node.looked_up and tree.can_extend(node):
                self._look_up(tree, node)
            children = node.children.values()
            if children and (tree.request.sampling.by_ratio or not call.trees):
                children = [max(children, key=lambda child: child.hit_rate)]  # type: ignore[assignment]
            for child in children:
                child.chance = node.chance * child.hit_rate
                if child.chance > floor:
                    heapq.heappush(candidates, (-child.chance, next(order), tree, child))

        for tree in trees:
            tree.chosen = []
            if not (tree.request.sampling.by_ratio and tree in modelled):
                offer_children(tree, tree.root)
        # Dropping a drawn guess after seeing it would bias the ratio rule, so these keep their rows.
        for tree, node in drawn[: len(prices)]:
            tree.chosen.append(node)
        num_chosen, last_chance = min(len(drawn), len(prices)), 1.0
        while candidates and num_chosen < len(prices) and -candidates[0][0] >= prices[num_chosen]:
            _, _, tree, node = heapq.heappop(candidates)
            if len(tree.chosen) < call.max_size:
                tree.chosen.append(node)
                num_chosen, last_chance = num_chosen + 1, node.chance
                offer_children(tree, node)
        return max(floor, min(prices[num_chosen], last_chance) if num_chosen < len(prices) else last_chance)

    def _look_up(self, tree: Tree, node: Node) -> None:
        node.looked_up = True
        place, matcher = [(tree.request, node.path)], tree.request.matcher
        guesses = {index: drafter.propose(place)[0] for index, drafter in self._instant}
        if matcher:
            guesses = {
                index: [guess for guess in found if matcher.is_legal((*node.path, guess.token))]
                for index, found in guesses.items()
            }
        if self._model_index is not None and node.path in tree.model_guesses:
            guesses[self._model_index] = tree.model_guesses[node.path]
        tree.add(node, guesses)

    def _worth_modelling(
        self, call: DraftBatch, unread: dict[Tree, int], bar: float
    ) -> tuple[list[tuple[Tree, Node]], int]:
        """The places for one more pass of the model, if what it may find is worth its time, and the pass's rows."""
        if not unread:
            return [], 0
        costs = self._model.costs
        assert costs
        row_price = call.prices.per_second * (costs.seconds(16) - costs.seconds(1)) / 15
        is_probe = time.monotonic() - self._last_modelled > costs.seconds(min(unread.values())) / _PROBE_SHARE
        places: list[tuple[Tree, Node]] = []
        num_rows, total_gain = 0, 0.0
        for tree, num_uncomputed in unread.items():
            nodes, gain = self._promising(call, tree, bar, row_price)
            backlog = 0 if tree.root.modelled else max(0, num_uncomputed - 1)
            num_steps_left = min(_MAX_READING_STEPS, tree.num_tokens_left / 2)
            gain -= row_price * (len(nodes) + min(backlog, 2 + backlog / num_steps_left))
            if is_probe and not tree.root.modelled:
                return [(tree, tree.root)], num_uncomputed
            if nodes and (gain > 0 or call.prices.is_free):
                places += [(tree, node) for node in nodes]
                num_rows, total_gain = num_rows + len(nodes) + backlog, total_gain + gain
        return (places, num_rows) if total_gain >= call.prices.per_second * costs.seconds(1) - row_price else ([], 0)

    def _promising(self, call: DraftBatch, tree: Tree, bar: float, row_price: float) -> tuple[list[Node], float]:
        """The nodes to model, ancestors included, and the tokens that their children may be expected to add."""
        open_nodes = [node for node in (tree.root, *tree.chosen) if not node.modelled and tree.can_extend(node)]
        unknown = [node for node in open_nodes if node.path not in tree.model_guesses]
        if call.prices.is_free:
            return open_nodes if unknown else [], 0.0
        if len(tree.chosen) == call.max_size:
            bar = max(bar, tree.chosen[-1].chance)
        recent = self._recent.get(tree.request.key) or self._recent_overall
        doubt = 1 / self._calibration.trust
        rates = sorted((odds / (odds + doubt) for odds in itertools.chain.from_iterable(recent)), reverse=True)
        logits_indices: set[Node] = set()
        total_gain = 0.0
        for node in unknown:
            # Squared, since the model is still worth asking where a lookup is unsure.
            unclaimed = node.chance * (1 - sum(child.hit_rate**2 for child in node.children.values()))
            gains = itertools.takewhile(lambda gain: gain > 0, (unclaimed * value - bar for value in rates))
            gain = _OPTIMISM * sum(gains) / len(recent)
            if gain > row_price:
                total_gain += gain
                ancestor: Node | None = node
                while ancestor and ancestor not in logits_indices:
                    logits_indices.add(ancestor)
                    ancestor = ancestor.parent
        return [node for node in open_nodes if node in logits_indices], total_gain

    def _ask_model(self, places: list[tuple[Tree, Node]], num_rows: int) -> list[tuple[Tree, Node]]:
        """Returns the guesses that were drawn for the ratio rule."""
        assert self._model_index is not None
        model, started = self._model, time.monotonic()
        answers = model.propose([(tree.request, node.path) for tree, node in places])
        self._last_modelled = time.monotonic()
        if model.costs and num_rows <= 2 * len(places):
            model.costs.observe(num_rows, self._last_modelled - started)
        drawn = []
        for (tree, node), guesses in zip(places, answers, strict=True):
            node.modelled = True
            if guesses:
                tree.model_guesses[node.path] = guesses
            tree.add(node, {self._model_index: guesses})
            children = [node.children[guess.token] for guess in guesses]
            if children:
                recent = self._recent.setdefault(tree.request.key, self._recent_overall.copy())
                recent.append(tuple(child.odds / self._calibration.trust for child in children[:2]))
                self._recent_overall.append(recent[-1])
            if children and children[0].support:
                children[0].chance = node.chance * children[0].hit_rate
                drawn.append((tree, children[0]))
        return drawn
