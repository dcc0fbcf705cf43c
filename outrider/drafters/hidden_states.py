"""The target's hidden states that a proposer has received and no drafter has read yet."""

from collections import defaultdict

from cachetools import FIFOCache

from outrider.protocol.messages import HiddenStateNeed, HiddenStates, HiddenStatesSent

_NUM_ENDED = 1 << 14  # ended requests to keep: far more than end during one forward pass


class ReceivedHiddenStates:
    """One request's, for the positions from `start` up to `end`."""

    def __init__(self) -> None:
        self.step = self.start = 0
        self._data = bytearray()
        self._token_bytes = 1

    @property
    def end(self) -> int:
        return self.start + len(self._data) // self._token_bytes

    def add(self, first: int, data: bytes, token_bytes: int) -> None:
        self._token_bytes = token_bytes
        if not self.start <= first <= self.end:
            self.start = first
        self.drop_from(first)
        self._data += data

    def drop_from(self, position: int) -> None:
        del self._data[max(0, position - self.start) * self._token_bytes :]

    def drop_before(self, position: int) -> None:
        if position > self.start:
            del self._data[: (position - self.start) * self._token_bytes]
            self.start = position

    def read(self, first: int, end: int) -> bytearray:
        return self._data[(first - self.start) * self._token_bytes : (end - self.start) * self._token_bytes]


class HiddenStateInbox:
    """Hidden states come from scorers and all else from the scheduler, so either may arrive first."""

    def __init__(self, need: HiddenStateNeed, first_step: int = 0) -> None:
        self._need = need
        self._first_step = first_step  # earlier ones were another scheduler's, whose keys meant other requests
        self._received: dict[int, ReceivedHiddenStates] = defaultdict(ReceivedHiddenStates)
        self._ended: FIFOCache[int, None] = FIFOCache(_NUM_ENDED)

    def __getitem__(self, key: int) -> ReceivedHiddenStates:
        return self._received[key]

    def receive(self, message: HiddenStates) -> None:
        if message.step < self._first_step:
            return
        for item in message.items:
            if item.key in self._ended or message.step < (received := self[item.key]).step:
                continue
            received.step = message.step
            if item.data:
                received.add(item.first_position, item.data, message.token_bytes)
            if self._need == "last":
                received.drop_before(item.first_position)

    def awaits(self, key: int, sent: HiddenStatesSent | None) -> bool:
        return bool(sent and sent.step and key not in self._ended and self[key].step < sent.step)

    def forget(self, key: int) -> None:
        self._received.pop(key, None)
        self._ended[key] = None
