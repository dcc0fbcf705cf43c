"""Proposes the text that a grammar forces. The target still chooses how to split it into tokens."""

from collections.abc import Sequence

from outrider.drafters.base import Drafter, DraftRequestState, DraftToken, Path
from outrider.text.vocabulary import Vocabulary

_MAX_TOKEN_BYTES = 32


class GrammarDrafter(Drafter):
    name = "grammar"

    def pair_with(self, vocabulary: Vocabulary) -> None:
        self._token_of_piece = {piece: token for token, piece in enumerate(vocabulary.pieces)}

    def propose(self, nodes: Sequence[tuple[DraftRequestState, Path]]) -> list[list[DraftToken]]:
        return [self._match(request.matcher.forced_after(path)) if request.matcher else [] for request, path in nodes]

    def _match(self, forced: bytes) -> list[DraftToken]:
        for length in range(min(len(forced), _MAX_TOKEN_BYTES), 0, -1):
            if (token := self._token_of_piece.get(forced[:length])) is not None:
                # At the end of the forced text, the target may prefer a token that runs on past it.
                return [DraftToken(token, 0.9 if length < len(forced) else 0.4)]
        return []
