"""Guesses at a request's next tokens, as a tree."""

import msgspec

ROOT = -1  # the parent of a guess that follows the last committed token


class Support(msgspec.Struct, frozen=True, array_like=True):
    """The distribution q that a guess was drawn from."""

    tokens: list[int]
    probs: list[float]


class Draft(msgspec.Struct, frozen=True, array_like=True):
    """Likelier guesses come first, so parents come before their children and every prefix is a draft too.

    Verifying takes one row for the last committed token and one for each guess: guess i is row i + 1.
    """

    tokens: list[int] = []
    parents: list[int] = []
    sources: list[int] = []  # which of the proposer's drafters made each guess
    supports: list[Support] = []  # only under the ratio rule

    def __len__(self) -> int:
        return len(self.tokens)

    def prefix(self, size: int) -> "Draft":
        return Draft(self.tokens[:size], self.parents[:size], self.sources[:size], self.supports[:size])

    def paths(self) -> list[tuple[int, ...]]:
        """For each row, the guessed tokens up to and including it."""
        paths: list[tuple[int, ...]] = [()]
        for token, parent in zip(self.tokens, self.parents, strict=True):
            paths.append((*paths[parent + 1], token))
        return paths


NO_DRAFT = Draft()
