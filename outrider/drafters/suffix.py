"""Proposes what followed the same last tokens in earlier replies."""

from array import array
from collections.abc import Sequence

from outrider.drafters.base import Drafter, DraftRequestState, DraftToken, Path
from outrider.drafters.ngram import confidence_of_match

_KEY_LENGTHS = (6, 3, 2)
_SEPARATOR = -1
_ARCHIVE_TOKENS = 1 << 16  # two archives, of about 20 MB each when full


class _Archive:
    """Replies end to end, and where each short run of tokens last ended."""

    def __init__(self) -> None:
        self.tokens = array("i")
        self._ends: dict[tuple[str | None, int], int] = {}

    def add(self, tokens: list[int], salt: str | None) -> None:
        self.tokens.append(_SEPARATOR)
        offset = len(self.tokens)
        self.tokens.extend(tokens)
        for length in _KEY_LENGTHS:
            for end in range(length, len(tokens)):
                self._ends[salt, hash(tuple(tokens[end - length : end]))] = offset + end

    def find(self, recent: list[int], salt: str | None) -> tuple[int, int] | None:
        """How many of the last tokens match an earlier reply, and the token that followed there."""
        for key_length in _KEY_LENGTHS:
            if end := self._ends.get((salt, hash(tuple(recent[-key_length:])))):
                length = 0
                while length < len(recent) and self.tokens[end - length - 1] == recent[-length - 1]:
                    length += 1
                return length, self.tokens[end]
        return None


class SuffixDrafter(Drafter):
    """A request sees only the replies to requests with its own `cache_salt`."""

    name = "suffix"

    def __init__(self, min_length: int, max_length: int, archive_tokens: int = _ARCHIVE_TOKENS) -> None:
        self._min_length = min_length
        self._max_length = max_length
        self._archive_tokens = archive_tokens
        self._archives = [_Archive(), _Archive()]  # the newer first

    def propose(self, nodes: Sequence[tuple[DraftRequestState, Path]]) -> list[list[DraftToken]]:
        return [self._match(request, path) for request, path in nodes]

    def forget(self, request: DraftRequestState) -> None:
        reply = request.tokens[max(0, request.num_prompt_tokens - max(_KEY_LENGTHS)) :][-self._archive_tokens :]
        if len(self._archives[0].tokens) + len(reply) > self._archive_tokens:
            self._archives = [_Archive(), self._archives[0]]
        self._archives[0].add(reply, request.cache_salt)

    def _match(self, request: DraftRequestState, path: Path) -> list[DraftToken]:
        recent = [*request.tokens[-self._max_length :], *path][-self._max_length :]
        matches = filter(None, (archive.find(recent, request.cache_salt) for archive in self._archives))
        length, token = max(matches, key=lambda match: match[0], default=(0, 0))
        return [DraftToken(token, confidence_of_match(length))] if length >= self._min_length else []
