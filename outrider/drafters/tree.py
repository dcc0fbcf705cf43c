"""One request's candidate guesses in one step."""

import itertools
from dataclasses import dataclass, field

from outrider.drafters.base import DraftStream, Guess, Path
from outrider.drafters.calibration import Calibration, Estimate
from outrider.sched.draft import ROOT, Draft, Support


@dataclass(slots=True, eq=False)
class Node:
    path: Path
    parent: "Node | None" = None
    hit_rate: float = 1.0  # how often such a guess is right if its parent is
    support: Support | None = None
    chance: float = 1.0  # that it is accepted, as of the last selection
    children: dict[int, "Node"] = field(default_factory=dict)
    guesses: dict[int, list[Guess]] = field(default_factory=dict)  # of what follows, by drafter
    estimates: list[Estimate] = field(default_factory=list)  # of those, after each round of asking
    looked_up: bool = False  # the instant drafters have been asked what follows
    modelled: bool = False  # the costly one has

    @property
    def odds(self) -> float:
        return self.hit_rate / (1 - self.hit_rate)

    @property
    def source(self) -> int:
        """The drafter that was surest of it."""
        assert self.parent
        made = self.parent.guesses.items()
        return max(
            (each.confidence, drafter) for drafter, found in made for each in found if each.token == self.path[-1]
        )[1]


class Tree:
    def __init__(self, stream: DraftStream, num_tokens_left: int, max_size: int, calibration: Calibration) -> None:
        self.stream = stream
        self.root = Node(())
        self.chosen: list[Node] = []  # likeliest first
        self.model_guesses: dict[Path, list[Guess]] = {}  # from this step, and from drafting ahead of it
        self.num_tokens_left = num_tokens_left
        self._max_depth = min(num_tokens_left, max_size)
        self._calibration = calibration
        self._num_tokens = len(stream.tokens)

    def can_extend(self, node: Node) -> bool:
        ends_reply = node.path and node.path[-1] in self.stream.sampling.end_tokens
        return len(node.path) < self._max_depth and not ends_reply

    def add(self, node: Node, guesses_by_drafter: dict[int, list[Guess]]) -> None:
        new = {drafter: guesses for drafter, guesses in guesses_by_drafter.items() if guesses}
        if not new:
            return
        for token, _, support in itertools.chain.from_iterable(new.values()):
            if token not in node.children:
                node.children[token] = Node((*node.path, token), node)
            node.children[token].support = support
        node.guesses |= new
        node.estimates.append(self._calibration.estimate(node.guesses))
        for token, hit_rate in node.estimates[-1].hit_rates.items():
            node.children[token].hit_rate = hit_rate

    def learn(self) -> None:
        """Follows the tokens committed since the tree grew. Every guess along them is known right or wrong."""
        node: Node | None = self.root
        for token in self.stream.tokens[self._num_tokens :]:
            if node is None:
                break
            for estimate in node.estimates:
                estimate.learn(token)
            node = node.children.get(token)

    def draft(self) -> Draft:
        index_of: dict[Node | None, int] = {node: index for index, node in enumerate(self.chosen)}
        supports = []
        if self.stream.sampling.by_ratio:
            supports = [node.support or Support([node.path[-1]], [1.0]) for node in self.chosen]
        return Draft(
            tokens=[node.path[-1] for node in self.chosen],
            parents=[index_of.get(node.parent, ROOT) for node in self.chosen],
            sources=[node.source for node in self.chosen],
            supports=supports,
        )
