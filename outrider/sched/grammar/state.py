"""Where one reply stands in its grammar, and which tokens may come next."""

import time
from typing import TYPE_CHECKING

import numpy as np

from outrider.sched.draft import Draft

if TYPE_CHECKING:
    import xgrammar

_ALL_ALLOWED = -1


class GrammarState:
    """Not thread-safe. In a mask, token t is allowed if bit t % 32 of word t // 32 is set.

    A path is a run of guesses after the committed tokens. The matcher stays at the last path asked about.
    """

    def __init__(self, matcher: "xgrammar.GrammarMatcher", admitted: np.ndarray, eos_token_ids: tuple[int, ...]):
        self._matcher = matcher
        self._admitted = admitted  # the mask of the tokens that this grammar may ever allow
        self._eos_token_ids = eos_token_ids
        self._cursor: list[int] = []  # the guesses that the matcher holds, never an EOS
        self._has_ended = False
        self.seconds_per_token = 0.0  # CPU time lately spent on a mask or a committed token, with a short memory

    def advance(self, token: int) -> None:
        started = time.thread_time()
        if not self.is_legal((token,)):
            raise ValueError(f"token {token} is not legal here")
        self._note_time(started, num_tokens=1)
        self._has_ended = token in self._eos_token_ids
        self._cursor.clear()

    def masks(self, draft: Draft) -> np.ndarray:
        """int32 [len(draft) + 1, words]. A row after an illegal guess or an EOS allows everything."""
        paths, started = draft.paths(), time.thread_time()
        masks = np.full((len(paths), len(self._admitted)), _ALL_ALLOWED, np.int32)
        for row in sorted(range(len(paths)), key=paths.__getitem__):  # depth first, to accept each guess once
            if self._seek(paths[row]):
                self._fill(masks[row])
        self._note_time(started, len(paths))
        return masks

    def is_legal(self, path: tuple[int, ...]) -> bool:
        if path and path[-1] in self._eos_token_ids:
            return self._seek(path[:-1]) and (self._matcher.is_completed() or _allows(self._mask(), path[-1]))
        return self._seek(path)

    def mask_after(self, path: tuple[int, ...]) -> np.ndarray | None:
        """int32 [words], or None if the path is illegal or has ended."""
        return self._mask() if self._seek(path) else None

    def forced_after(self, path: tuple[int, ...]) -> bytes:
        """The whole characters that must come next. Empty in the middle of a character."""
        return self._matcher.find_jump_forward_string().encode() if self._seek(path) else b""

    def _note_time(self, started: float, num_tokens: int) -> None:
        self.seconds_per_token += 0.2 * ((time.thread_time() - started) / num_tokens - self.seconds_per_token)

    def _seek(self, path: tuple[int, ...]) -> bool:
        """Moves the matcher to the end of `path`, and says whether the reply can go on from there."""
        if self._has_ended:
            return False
        num_shared = 0
        for held, token in zip(self._cursor, path, strict=False):
            if held != token:
                break
            num_shared += 1
        if num_shared < len(self._cursor):
            self._matcher.rollback(len(self._cursor) - num_shared)
            del self._cursor[num_shared:]
        for token in path[num_shared:]:
            is_text = _allows(self._admitted, token) and token not in self._eos_token_ids
            if not (is_text and self._matcher.accept_token(token)):
                return False
            self._cursor.append(token)
        return True

    def _mask(self) -> np.ndarray:
        mask = np.empty_like(self._admitted)
        self._fill(mask)
        return mask

    def _fill(self, mask: np.ndarray) -> None:
        self._matcher.fill_next_token_bitmask(mask)
        mask &= self._admitted  # in free text, xgrammar allows every control token and even padding
        if not mask.any():
            # The vocabulary cannot spell what must follow. Ending here makes the reply fail its check.
            mask[:] = pack_mask(np.isin(np.arange(32 * len(mask)), self._eos_token_ids))


def pack_mask(is_allowed: np.ndarray) -> np.ndarray:
    """bool [tokens] to int32 [words]."""
    return np.packbits(np.pad(is_allowed, (0, -len(is_allowed) % 32)), bitorder="little").view(np.int32)


def _allows(mask: np.ndarray, token: int) -> bool:
    return 0 <= token < 32 * len(mask) and bool(mask.item(token // 32) >> token % 32 & 1)
