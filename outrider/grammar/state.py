"""One reply's position in its grammar, and which tokens may come next."""

import operator
import time
from typing import TYPE_CHECKING

import numpy as np

from outrider.grammar.utf8 import COMPLETE, Utf8Tokens, pack_mask
from outrider.protocol.draft import Draft

if TYPE_CHECKING:
    import xgrammar

_ALL_ALLOWED = -1
# Every request waits while a grammar is matched, and an ambiguous one gets slower with each token. xgrammar counts
# none of that work (its list of parser states stays short), so CPU time is the only measure.
SLOW_TOKEN_SECONDS = 0.05
_MAX_SLOW_SECONDS = 0.5
_MAX_DRAFTED_SECONDS = 0.002
_NUM_RETIMINGS = 2


class GrammarState:
    """Not thread-safe. In a mask, token t is allowed if bit t % 32 of word t // 32 is set.

    A path is a run of draft tokens after the committed tokens. The matcher stays at the last path asked about.
    """

    def __init__(
        self, matcher: "xgrammar.GrammarMatcher", admitted: np.ndarray, utf8: Utf8Tokens, eos_token_ids: tuple[int, ...]
    ) -> None:
        self._matcher = matcher
        self._admitted = admitted  # the mask of the tokens that this grammar may ever allow
        self._utf8 = utf8
        self._eos_token_ids = eos_token_ids
        self._path: list[int] = []  # the draft tokens that the matcher holds, never an EOS
        self._pending = [COMPLETE]  # after the committed tokens, and after each of those draft tokens
        self._has_ended = False
        self._mask_seconds = 0.0  # of the slowest of the last masks
        self._mean_seconds = 0.0  # a moving average, per token
        self._slow_seconds = 0.0  # spent on slow tokens, less what quick ones have made up since

    @property
    def is_worth_drafting(self) -> bool:
        return self._mean_seconds <= _MAX_DRAFTED_SECONDS

    @property
    def is_too_slow(self) -> bool:
        return self._slow_seconds > _MAX_SLOW_SECONDS

    def advance(self, token: int) -> None:
        started = time.thread_time()
        if not self.is_legal((token,)):
            raise ValueError(f"token {token} is not legal here")
        self._has_ended = token in self._eos_token_ids
        if not self._has_ended:
            self._record_time(token, self._mask_seconds + time.thread_time() - started)
        self._path.clear()
        del self._pending[:-1]

    def masks(self, draft: Draft) -> np.ndarray:
        """int32 [len(draft) + 1, words]. A row after an illegal draft token or an EOS allows everything."""
        paths, times = draft.paths(), [time.thread_time()]
        masks = np.full((len(paths), len(self._admitted)), _ALL_ALLOWED, np.int32)
        for row in sorted(range(len(paths)), key=paths.__getitem__):  # depth first, to match each token once
            if self._seek(paths[row]):
                self._fill(masks[row])
            times.append(time.thread_time())
        self._mask_seconds = max(map(operator.sub, times[1:], times))
        return masks

    def is_legal(self, path: tuple[int, ...]) -> bool:
        if not path or path[-1] not in self._eos_token_ids:
            return self._seek(path)
        if not self._seek(path[:-1]):
            return False
        return (self._pending[-1] == COMPLETE and self._matcher.is_completed()) or _allows(self._mask(), path[-1])

    def mask_after(self, path: tuple[int, ...]) -> np.ndarray | None:
        """int32 [words], or None if the path is illegal or has ended."""
        return self._mask() if self._seek(path) else None

    def forced_after(self, path: tuple[int, ...]) -> bytes:
        """The whole characters that must come next. Empty in the middle of a character."""
        return self._matcher.find_jump_forward_string().encode() if self._seek(path) else b""

    def _record_time(self, token: int, seconds: float) -> None:
        """`seconds` may include a pause or a draft token's mask, so a slow token is timed again."""
        for _ in range(_NUM_RETIMINGS):
            if seconds > SLOW_TOKEN_SECONDS:
                started = time.thread_time()
                self.mask_after(())
                self._seek((token,))
                seconds = min(seconds, time.thread_time() - started)
        self._mean_seconds += 0.2 * (seconds - self._mean_seconds)
        change = seconds if seconds > SLOW_TOKEN_SECONDS else -SLOW_TOKEN_SECONDS
        self._slow_seconds = max(0.0, self._slow_seconds + change)

    def _seek(self, path: tuple[int, ...]) -> bool:
        """Moves the matcher to the end of `path`, and says whether the reply can go on from there."""
        if self._has_ended:
            return False
        num_shared = 0
        for held, token in zip(self._path, path, strict=False):
            if held != token:
                break
            num_shared += 1
        if num_shared < len(self._path):
            self._matcher.rollback(len(self._path) - num_shared)
            del self._path[num_shared:], self._pending[num_shared + 1 :]
        for token in path[num_shared:]:
            is_text = _allows(self._admitted, token) and token not in self._eos_token_ids
            pending = self._utf8.after(self._pending[-1], token) if is_text else None
            if not (pending and self._matcher.accept_token(token)):
                return False
            self._path.append(token)
            self._pending.append(pending)
        return True

    def _mask(self) -> np.ndarray:
        mask = np.empty_like(self._admitted)
        self._fill(mask)
        return mask

    def _fill(self, mask: np.ndarray) -> None:
        self._matcher.fill_next_token_bitmask(mask)
        mask &= self._admitted  # in free text, xgrammar allows every control token and even padding
        mask &= self._utf8.masks[self._pending[-1]]
        if not mask.any():
            # The vocabulary cannot spell what must follow. Ending here makes the reply fail its check.
            mask[:] = pack_mask(np.isin(np.arange(32 * len(mask)), self._eos_token_ids))


def _allows(mask: np.ndarray, token: int) -> bool:
    return 0 <= token < 32 * len(mask) and bool(mask.item(token // 32) >> token % 32 & 1)
