"""What a scheduler is built from, and what it shares with its lanes."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

import msgspec

from outrider.sched.copies import Copies
from outrider.sched.feed import Feed
from outrider.sched.messages import Forget, Preload, Send, Serving, Update
from outrider.sched.planning import Queue
from outrider.sched.request import Request
from outrider.sched.stats import Stats


class SchedulerSpec(msgspec.Struct, frozen=True):
    workers: list[str]  # the addresses that must be ready before serving starts
    max_num_seqs: int = 256
    max_num_batched_tokens: int = 256
    max_queued: int = 16384
    num_speculative_tokens: int = 0
    adaptive: bool = True
    steps_in_flight: int = 1  # for each scorer; more than one pays only if the roles do not share hardware
    draft_deadline: float = 10.0  # seconds, as are the next three
    recovery_timeout: float = 300.0
    scale_up_delay: float | None = None  # None if there can be no further scorers
    scale_down_delay: float = 60.0
    # For a scheduler that replaces another.
    serving: Serving | None = None
    first_step: int = 1  # above every step of the earlier ones, whose verdicts may still come


@dataclass
class ProposerLink:
    address: str
    drafters: list[str]
    feed: Feed
    copies: Copies = field(default_factory=lambda: Copies(with_grammar=True))
    is_late: bool = False  # it is asked for nothing more until it answers

    def preload(self, requests: Iterable[Request]) -> Preload | None:
        updates = [self.copies.update(each) for each in requests if each.grammar and each not in self.copies]
        return Preload(updates) if updates else None

    def forget(self, requests: list[Request]) -> Forget | None:
        only_fed = [request for request in requests if self.feed.forget(request) and request not in self.copies]
        updates = self.copies.forget(requests) + [Update(request.key, []) for request in only_fed]
        return Forget(updates) if updates else None


@dataclass
class Context:
    """What the lanes share with their scheduler."""

    spec: SchedulerSpec
    send: Send
    clock: Callable[[], float]
    step_ids: Iterator[int]
    waiting: Queue = field(default_factory=Queue)
    stats: Stats = field(default_factory=Stats)
