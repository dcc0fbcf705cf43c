"""The target's hidden states that a proposer has received and no drafter has read yet."""

from cachetools import FIFOCache

from outrider.sched.messages import Features, Fed

_NUM_ENDED = 1 << 14  # far more than end while one pass is under way


class FeatureRows:
    """One request's, for the positions from `start` up to `end`."""

    def __init__(self) -> None:
        self.step = self.start = 0
        self._data = bytearray()
        self._row_bytes = 1

    @property
    def end(self) -> int:
        return self.start + len(self._data) // self._row_bytes

    def add(self, step: int, first: int, data: bytes, row_bytes: int) -> None:
        self.step, self._row_bytes = step, row_bytes
        if not self.start <= first <= self.end:
            self.start = first
        self.drop_from(first)
        self._data += data

    def drop_from(self, position: int) -> None:
        del self._data[max(0, position - self.start) * self._row_bytes :]

    def take(self, first: int, end: int) -> bytearray:
        """Keeps the last of them, since a step may be drafted again."""
        rows = self._data[(first - self.start) * self._row_bytes : (end - self.start) * self._row_bytes]
        del self._data[: (end - 1 - self.start) * self._row_bytes]
        self.start = end - 1
        return rows


class FeatureInbox:
    """Features come from scorers and all else from the scheduler, so either may be first."""

    def __init__(self, first_step: int = 0) -> None:
        self._first_step = first_step  # earlier ones were another scheduler's, whose keys meant other requests
        self._rows: dict[int, FeatureRows] = {}
        self._ended: FIFOCache[int, None] = FIFOCache(_NUM_ENDED)

    def __getitem__(self, key: int) -> FeatureRows:
        return self._rows.setdefault(key, FeatureRows())

    def receive(self, message: Features) -> None:
        if message.step < self._first_step:
            return
        for item in message.items:
            if item.key not in self._ended and message.step > self[item.key].step:
                self[item.key].add(message.step, item.first_position, item.rows, message.row_bytes)

    def awaits(self, key: int, fed: Fed | None) -> bool:
        return bool(fed and key not in self._ended and self[key].step < fed.step)

    def forget(self, key: int) -> None:
        self._rows.pop(key, None)
        self._ended[key] = None
