"""Prompt lookup: proposes what followed the last time that the request's own text ended as it does now."""

from collections.abc import Sequence

from outrider.drafters.base import Drafter, DraftRequestState, DraftToken, Path

_MAX_HISTORY = 32768  # tokens searched, which bounds the time of a lookup


def as_text(tokens: Sequence[int]) -> str:
    """A character for each token, so that the string methods do the searching."""
    return "".join(map(chr, tokens))


def confidence_of_match(length: int, agreement: float = 1.0) -> float:
    """`agreement` is the share of such matches with the same next token. Fitted to chat, code and editing replies."""
    odds = 0.6 * length**1.1 * agreement**1.5
    return odds / (1 + odds)


class NgramDrafter(Drafter):
    name = "ngram"

    def __init__(self, min_length: int, max_length: int) -> None:
        self._min_length = min_length
        self._max_length = max_length
        self._texts: dict[int, str] = {}

    def propose(self, nodes: Sequence[tuple[DraftRequestState, Path]]) -> list[list[DraftToken]]:
        return [self._match(self._text(request) + as_text(path)) for request, path in nodes]

    def forget(self, request: DraftRequestState) -> None:
        self._texts.pop(request.key, None)

    def _text(self, request: DraftRequestState) -> str:
        text = self._texts.get(request.key, "")
        if len(text) < len(request.tokens):
            text = self._texts[request.key] = text + as_text(request.tokens[len(text) :])
        return text[-_MAX_HISTORY:]

    def _match(self, text: str) -> list[DraftToken]:
        """The latest of the longest matches. Each search goes on backwards from the last, for a longer one."""
        next_token, length, limit = None, self._min_length - 1, len(text) - 1
        while length < self._max_length and (start := text.rfind(text[-length - 1 :], 0, limit)) >= 0:
            limit = start + length + 1
            length += 1
            while length < min(self._max_length, limit) and text[limit - length - 1] == text[-length - 1]:
                length += 1
            next_token = text[limit]
        if next_token is None:
            return []
        num_alike, num_matches = text.count(text[-length:] + next_token), text.count(text[-length:], 0, -1)
        return [DraftToken(ord(next_token), confidence_of_match(length, num_alike / num_matches))]
