"""The tokens that keep a reply valid UTF-8. xgrammar allows surrogates, overlong forms and, in free text, any byte."""

from collections.abc import Sequence

import numpy as np

type Pending = tuple[int, int, int]  # the bytes that a character still lacks, and the range of the next one

COMPLETE: Pending = (0, 0x80, 0xBF)
_AFTER_LEAD: dict[int, Pending] = {  # RFC 3629, section 4
    **dict.fromkeys(range(0xC2, 0xE0), (1, 0x80, 0xBF)),
    **dict.fromkeys(range(0xE1, 0xF0), (2, 0x80, 0xBF)),
    **dict.fromkeys(range(0xF1, 0xF4), (3, 0x80, 0xBF)),
    0xE0: (2, 0xA0, 0xBF),
    0xED: (2, 0x80, 0x9F),
    0xF0: (3, 0x90, 0xBF),
    0xF4: (3, 0x80, 0x8F),
}


class Utf8Tokens:
    def __init__(self, pieces: Sequence[bytes]) -> None:
        self._pieces = pieces
        is_ascii = np.array([piece.isascii() for piece in pieces])
        others = np.flatnonzero(~is_ascii).tolist()
        self.masks: dict[Pending, np.ndarray] = {}
        for pending in {COMPLETE, *_AFTER_LEAD.values()}:
            is_valid = is_ascii & (pending == COMPLETE)
            is_valid[others] = [self.after(pending, token) is not None for token in others]
            self.masks[pending] = pack_mask(is_valid)

    def after(self, pending: Pending, token: int) -> Pending | None:
        """None if the token's bytes cannot come next."""
        piece = self._pieces[token]
        if pending == COMPLETE and piece.isascii():
            return COMPLETE
        for byte in piece:
            num_lacking, low, high = pending
            if num_lacking and low <= byte <= high:
                pending = (num_lacking - 1, 0x80, 0xBF)
            elif not num_lacking and byte in _AFTER_LEAD:
                pending = _AFTER_LEAD[byte]
            elif num_lacking or byte >= 0x80:
                return None
        return pending


def pack_mask(is_allowed: np.ndarray) -> np.ndarray:
    """bool [tokens] to int32 [words]."""
    return np.packbits(np.pad(is_allowed, (0, -len(is_allowed) % 32)), bitorder="little").view(np.int32)
