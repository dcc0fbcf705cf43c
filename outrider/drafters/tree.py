"""One request's candidate guesses in one step."""

from dataclasses import dataclass, field

from outrider.drafters.base import DraftRequestState, DraftToken, Path
from outrider.drafters.calibration import Calibration, Guesses
from outrider.protocol.draft import ROOT, Draft, Support


@dataclass(slots=True, eq=False)
class Node:
    path: Path
    parent: "Node | None" = None
    hit_rate: float = 1.0  # how often such a guess is right if its parent is
    source: int = 0  # the drafter that was surest of it
    confidence: float = 0.0  # that drafter's
    support: Support | None = None
    chance: float = 1.0  # that it is accepted, as of the last selection
    children: dict[int, "Node"] = field(default_factory=dict)
    rounds: list[Guesses] = field(default_factory=list)  # the guesses of what follows, after each round of asking
    looked_up: bool = False  # the instant drafters have been asked what follows
    modelled: bool = False  # the costly one has

    @property
    def odds(self) -> float:
        return self.hit_rate / (1 - self.hit_rate)


class Tree:
    def __init__(
        self, request: DraftRequestState, num_tokens_left: int, max_size: int, calibration: Calibration
    ) -> None:
        self.request = request
        self.root = Node(())
        self.chosen: list[Node] = []  # likeliest first
        self.model_guesses: dict[Path, list[DraftToken]] = {}  # from this step, and from drafting ahead of it
        self.num_tokens_left = num_tokens_left
        self._max_depth = min(num_tokens_left, max_size)
        self._calibration = calibration
        self._num_tokens = len(request.tokens)

    def can_extend(self, node: Node) -> bool:
        ends_reply = node.path and node.path[-1] in self.request.sampling.stop_token_ids
        return len(node.path) < self._max_depth and not ends_reply

    def add(self, node: Node, guesses: Guesses) -> None:
        new = {drafter: made for drafter, made in guesses.items() if made}
        if not new:
            return
        for drafter, made in new.items():
            for token, confidence, support in made:
                if token not in node.children:
                    node.children[token] = Node((*node.path, token), node)
                child = node.children[token]
                child.support = support
                if confidence >= child.confidence:
                    child.source, child.confidence = drafter, confidence
        node.rounds.append(node.rounds[-1] | new if node.rounds else new)
        for token, hit_rate in self._calibration.hit_rates(node.rounds[-1]).items():
            node.children[token].hit_rate = hit_rate

    def learn(self) -> None:
        """Follows the tokens committed since the tree grew. Every guess along them is known right or wrong."""
        node: Node | None = self.root
        for token in self.request.tokens[self._num_tokens :]:
            if node is None:
                break
            for guesses in node.rounds:
                self._calibration.learn(guesses, token)
            node = node.children.get(token)

    def draft(self) -> Draft:
        index_of: dict[Node | None, int] = {node: index for index, node in enumerate(self.chosen)}
        supports = []
        if self.request.sampling.by_ratio:
            supports = [node.support or Support([node.path[-1]], [1.0]) for node in self.chosen]
        return Draft(
            tokens=[node.path[-1] for node in self.chosen],
            parents=[index_of.get(node.parent, ROOT) for node in self.chosen],
            sources=[node.source for node in self.chosen],
            supports=supports,
        )
