"""Chooses the draft tokens to verify: the nodes of highest value over all requests, while each is worth its price."""

import heapq
import itertools
import math

from outrider.drafters.tree.nodes import Node, Tree
from outrider.protocol.messages import DraftBatch

_MIN_VALUE = 0.02


def rerank(batch: DraftBatch, trees: list[Tree], sampled: list[tuple[Tree, Node]]) -> float:
    """Sets each tree's `chosen`, and returns the value that a new node must beat to be chosen too.

    No child is worth more than its parent, so a best-first search finds the top nodes, and they form trees.
    """
    prices = batch.prices.per_token
    min_value = -math.inf if batch.prices.is_free else _MIN_VALUE
    frontier: list[tuple[float, int, Tree, Node]] = []
    tie_breaks = itertools.count()

    def push_children(tree: Tree, node: Node) -> None:
        tree.look_up(node)
        children = list(node.children.values())
        if children and (tree.request.sampling.by_ratio or not batch.trees):  # its draft must be a chain
            children = [max(children, key=lambda child: child.acceptance_rate)]
        for child in children:
            child.value = node.value * child.acceptance_rate
            if child.value > min_value:
                heapq.heappush(frontier, (-child.value, next(tie_breaks), tree, child))

    for tree in trees:
        tree.chosen = []
        if not tree.is_sampled:
            push_children(tree, tree.root)
    # Dropping a sampled token after seeing it would bias the ratio rule, so these are chosen whatever their value.
    for tree, node in sampled[: len(prices)]:
        tree.chosen.append(node)
    num_chosen, lowest_value = min(len(sampled), len(prices)), 1.0
    while frontier and num_chosen < len(prices) and -frontier[0][0] >= prices[num_chosen]:
        _, _, tree, node = heapq.heappop(frontier)
        if len(tree.chosen) < batch.max_size:
            tree.chosen.append(node)
            num_chosen, lowest_value = num_chosen + 1, node.value
            push_children(tree, node)
    # A new node gets in by paying the next price, or by displacing the worst that was chosen.
    next_price = prices[num_chosen] if num_chosen < len(prices) else math.inf
    return max(min_value, min(next_price, lowest_value))
