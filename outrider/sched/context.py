"""What a scheduler is built from, and what it shares with its replicas' schedulers."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import msgspec

from outrider.protocol.messages import Send, Serving
from outrider.sched.stats import Stats
from outrider.sched.waiting import WaitingQueue


class SchedulerSpec(msgspec.Struct, frozen=True):
    workers: list[str]  # the addresses that must be ready before serving starts
    max_num_seqs: int = 256
    max_num_batched_tokens: int = 256
    max_queued: int = 16384
    num_speculative_tokens: int = 0
    adaptive: bool = True  # whether measured costs decide the size of drafts
    trees: bool = True  # whether drafts may branch
    steps_in_flight: int = 1  # for each scorer; more than one pays only if the roles do not share hardware
    draft_deadline: float = 10.0  # seconds, as are the next three
    recovery_timeout: float = 300.0
    scale_up_delay: float | None = None  # None if there can be no further scorers
    scale_down_delay: float = 60.0
    # For a scheduler that replaces another.
    serving: Serving | None = None
    first_step: int = 1  # above every step of the earlier ones, whose results may still come


@dataclass
class Context:
    spec: SchedulerSpec
    send: Send
    clock: Callable[[], float]
    step_ids: Iterator[int]
    waiting: WaitingQueue = field(default_factory=WaitingQueue)
    stats: Stats = field(default_factory=Stats)
