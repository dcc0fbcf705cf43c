"""One request's draft tree in one step: every token that was proposed, and those chosen to be verified."""

from dataclasses import dataclass, field

from outrider.drafters.base import Drafter, DraftRequestState, DraftToken, Path
from outrider.drafters.tree.calibration import Calibration, Proposals
from outrider.protocol.draft import ROOT, Draft, Support


@dataclass(slots=True, eq=False)
class Node:
    path: Path
    parent: "Node | None" = None
    acceptance_rate: float = 1.0  # the probability that it is accepted if its parent is
    value: float = 1.0  # the probability that it is accepted, as of the last reranking
    source: int = 0  # the index of the drafter that was surest of it
    confidence: float = 0.0  # that drafter's
    support: Support | None = None
    children: dict[int, "Node"] = field(default_factory=dict)  # by token
    proposals: list[Proposals] = field(default_factory=list)  # of children: all so far, each time that some were added
    is_looked_up: bool = False  # the lookups have proposed its children
    is_expanded: bool = False  # the model has run on it in this step

    @property
    def odds(self) -> float:
        return self.acceptance_rate / (1 - self.acceptance_rate)


@dataclass(eq=False)
class Tree:
    request: DraftRequestState
    num_tokens_left: int
    max_size: int
    lookups: dict[int, Drafter]
    calibration: Calibration

    def __post_init__(self) -> None:
        self.root = Node(())
        self.chosen: list[Node] = []  # highest value first
        self.is_sampled = False  # the draft is a chain that the model samples for the ratio rule, without lookup
        self.model_proposals: dict[Path, list[DraftToken]] = {}  # from this step, and from drafting ahead of it
        self._max_depth = min(self.num_tokens_left, self.max_size)
        self._num_committed = len(self.request.tokens)

    def can_extend(self, node: Node) -> bool:
        ends_reply = node.path and node.path[-1] in self.request.sampling.stop_token_ids
        return len(node.path) < self._max_depth and not ends_reply

    def look_up(self, node: Node) -> None:
        """Adds the children that take no forward pass: the lookups', and any that the model drafted ahead."""
        if node.is_looked_up or not self.can_extend(node):
            return
        node.is_looked_up = True
        proposals = {source: each.propose([(self.request, node.path)])[0] for source, each in self.lookups.items()}
        if matcher := self.request.matcher:
            for source, proposal in proposals.items():
                proposals[source] = [each for each in proposal if matcher.is_legal((*node.path, each.token))]
        if self.calibration.model_source is not None and node.path in self.model_proposals:
            proposals[self.calibration.model_source] = self.model_proposals[node.path]
        self.add_children(node, proposals)

    def add_children(self, node: Node, proposals: Proposals) -> None:
        new = {source: proposal for source, proposal in proposals.items() if proposal}
        if not new:
            return
        for source, proposal in new.items():
            for token, confidence, support in proposal:
                if token not in node.children:
                    node.children[token] = Node((*node.path, token), parent=node)
                child = node.children[token]
                child.support = support
                if confidence >= child.confidence:
                    child.source, child.confidence = source, confidence
        node.proposals.append(node.proposals[-1] | new if node.proposals else new)
        for token, rate in self.calibration.acceptance_rates(node.proposals[-1]).items():
            node.children[token].acceptance_rate = rate

    def calibrate(self) -> None:
        """Learns from the tokens committed since. Along their path, even proposals that were not verified count."""
        node = self.root
        for token in self.request.tokens[self._num_committed :]:
            for proposals in node.proposals:
                self.calibration.learn(proposals, token)
            if token not in node.children:
                break
            node = node.children[token]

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
