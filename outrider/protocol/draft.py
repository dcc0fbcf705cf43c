"""A request's draft tokens, as a tree."""

import msgspec

ROOT = -1  # the parent of a draft token that follows the last committed token


class Support(msgspec.Struct, frozen=True, array_like=True):
    """The distribution q that a draft token was drawn from."""

    tokens: list[int]
    probs: list[float]


class Draft(msgspec.Struct, frozen=True, array_like=True):
    """Likelier tokens come first, so parents come before their children and every prefix is a draft too."""

    tokens: list[int] = []
    parents: list[int] = []
    sources: list[int] = []  # which of the proposer's drafters proposed each token
    supports: list[Support] = []  # only under the ratio rule

    def __len__(self) -> int:
        return len(self.tokens)

    def prefix(self, size: int) -> "Draft":
        return Draft(self.tokens[:size], self.parents[:size], self.sources[:size], self.supports[:size])

    def paths(self) -> list[tuple[int, ...]]:
        """The empty path, and then for each draft token the path that ends with it."""
        paths: list[tuple[int, ...]] = [()]
        for token, parent in zip(self.tokens, self.parents, strict=True):
            paths.append((*paths[parent + 1], token))
        return paths


NO_DRAFT = Draft()
