"""What a drafting model finds out about a request's likeliest continuations while its draft is being scored."""

import heapq

from outrider.drafters.base import Drafter, DraftToken, Path
from outrider.drafters.tree import Tree

_PLACES_PER_PASS = 4  # few enough to cost about as much as one
_MAX_PLACES = 48  # in one step; a recurrent model keeps only so many unverified rows
_MIN_CHANCE = 0.03


class Lookahead:
    """Only for the match rule, under which a guess depends on the text before it and on nothing that was drawn."""

    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        self._num_tokens = len(tree.request.tokens)
        self._guesses = dict(tree.model_guesses)
        self._read: set[Path] = set()  # the places that the model has been asked about in this step
        self._chances = {node.path: node.chance for node in (tree.root, *tree.chosen)}
        nodes = [tree.root]
        for node in nodes:
            if node.modelled:
                self._read.add(node.path)
                nodes += node.children.values()
        for path in sorted(self._guesses, key=len):
            self._spread(path)

    def extend(self, model: Drafter) -> bool:
        """One pass over the likeliest places that are still unknown. False if none is worth it."""
        unknown = (path for path in self._chances if path not in self._guesses and self._is_open(path))
        best = heapq.nlargest(_PLACES_PER_PASS, unknown, key=self._chances.__getitem__)
        paths = sorted({path[:length] for path in best for length in range(len(path) + 1)} - self._read, key=len)
        if not paths or len(self._read) + len(paths) > _MAX_PLACES:
            return False
        self._read.update(paths)
        for path, guesses in zip(paths, model.propose([(self._tree.request, path) for path in paths]), strict=True):
            if guesses:
                self._guesses[path] = guesses
                self._spread(path)
        return True

    def still_valid(self) -> dict[Path, list[DraftToken]]:
        """The guesses that follow the tokens committed since, by their paths from there."""
        committed = tuple(self._tree.request.tokens[self._num_tokens :])
        length = len(committed)
        return {path[length:]: guesses for path, guesses in self._guesses.items() if path[:length] == committed}

    def _is_open(self, path: Path) -> bool:
        ends_reply = bool(path) and path[-1] in self._tree.request.sampling.stop_token_ids
        is_likely = self._chances[path] > _MIN_CHANCE and len(path) < self._tree.num_tokens_left
        return is_likely and not ends_reply and path not in self._read

    def _spread(self, path: Path) -> None:
        for guess in self._guesses[path]:
            self._chances.setdefault((*path, guess.token), self._chances.get(path, 0.0) * guess.confidence)
