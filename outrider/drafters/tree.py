"""One request's candidate guesses in one step."""

from dataclasses import dataclass, field

from outrider.drafters.base import DraftStream, Guess, Path
from outrider.drafters.calibration import Calibration, Estimate
from outrider.sched.draft import ROOT, Draft, Support


@dataclass(slots=True, eq=False)
class Node:
    path: Path
    parent: "Node | None" = None
    confidences: dict[int, float] = field(default_factory=dict)  # by the drafters that guessed it
    estimates: list[Estimate] = field(default_factory=list)  # the last one stands
    support: Support | None = None
    chance: float = 1.0  # that it is accepted, as of the last selection
    children: dict[int, "Node"] = field(default_factory=dict)
    looked_up: bool = False  # the instant drafters have been asked what follows
    modelled: bool = False  # the costly one has

    @property
    def hit_rate(self) -> float:
        return self.estimates[-1].hit_rate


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
        for drafter, guesses in guesses_by_drafter.items():
            for token, confidence, support in guesses:
                if token not in node.children:
                    node.children[token] = Node((*node.path, token), node)
                node.children[token].confidences[drafter] = confidence
                node.children[token].support = support
        claims: dict[int, float] = {}  # how sure each drafter is that one of its guesses is right
        for child in node.children.values():
            for drafter, confidence in child.confidences.items():
                claims[drafter] = claims.get(drafter, 0.0) + confidence * self._calibration.trust(drafter)
        for child in node.children.values():
            rivals = (claim for drafter, claim in claims.items() if drafter not in child.confidences)
            child.estimates.append(self._calibration.estimate(child.confidences, 0.8 * max(rivals, default=0.0)))

    def learn(self) -> None:
        """Follows the tokens committed since the tree grew. Every guess along them is known right or wrong."""
        node: Node | None = self.root
        for token in self.stream.tokens[self._num_tokens :]:
            if node is None:
                break
            for guessed, child in node.children.items():
                self._calibration.learn(child.estimates, child.confidences, hit=guessed == token)
            node = node.children.get(token)

    def draft(self) -> Draft:
        index_of: dict[Node | None, int] = {node: index for index, node in enumerate(self.chosen)}
        supports = []
        if self.stream.sampling.by_ratio:
            supports = [node.support or Support([node.path[-1]], [1.0]) for node in self.chosen]
        return Draft(
            tokens=[node.path[-1] for node in self.chosen],
            parents=[index_of.get(node.parent, ROOT) for node in self.chosen],
            sources=[max(node.confidences, key=node.confidences.__getitem__) for node in self.chosen],
            supports=supports,
        )
