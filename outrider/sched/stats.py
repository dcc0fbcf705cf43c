"""Running totals, for `status` and the metrics."""

from collections import Counter
from typing import Any

from outrider.protocol.draft import Draft
from outrider.protocol.messages import Progress, Timing
from outrider.sched.request import Request


class Stats:
    def __init__(self) -> None:
        self.totals = Counter(dict.fromkeys(("steps", "prompt_tokens", "generation_tokens", "preemptions"), 0))
        self.totals["replays"] = 0  # requests that were computed again after a failure
        self.totals.update(prefix_cache_queries=0, prefix_cache_hits=0)  # in prompt tokens
        self.seconds = dict.fromkeys(("drafting", "masks", "pass", "logits", "messages"), 0.0)
        self.ahead_hits: Counter[bool] = Counter()
        self._num_drafts = self._num_accepted_branches = 0
        self._accepted_by_position: Counter[int] = Counter()
        self._drafted_by_source: Counter[str] = Counter()
        self._accepted_by_source: Counter[str] = Counter()

    def count_step(self, timing: Timing, seconds: float) -> None:
        self.totals["steps"] += 1
        self.seconds["pass"] += timing.pass_seconds
        self.seconds["logits"] += timing.logits_seconds
        self.seconds["messages"] += seconds - timing.pass_seconds - timing.logits_seconds

    def count_tokens(self, request: Request, progress: Progress, has_prefix_cache: bool) -> None:
        self.totals["generation_tokens"] += len(progress.tokens)
        if 0 < len(progress.tokens) == request.num_output_tokens:  # its prefill has just ended
            self.totals["prompt_tokens"] += len(request.spec.prompt)
            self.totals["prefix_cache_queries"] += len(request.spec.prompt) * has_prefix_cache
            self.totals["prefix_cache_hits"] += progress.num_cached_tokens

    def count_draft(self, draft: Draft, accepted: list[int], source_names: list[str]) -> None:
        self._num_drafts += 1
        self._num_accepted_branches += any(draft.parents.index(draft.parents[index]) != index for index in accepted)
        self._accepted_by_position.update(range(len(accepted)))
        self._drafted_by_source.update(source_names[source] for source in draft.sources)
        self._accepted_by_source.update(source_names[draft.sources[index]] for index in accepted)

    def report(self) -> dict[str, Any]:
        return {
            "totals": dict(self.totals),
            "seconds": self.seconds,
            "speculation": {
                "drafts": self._num_drafts,
                "draft_tokens": self._drafted_by_source.total(),
                "accepted_tokens": self._accepted_by_source.total(),
                "accepted_branches": self._num_accepted_branches,  # drafts in which a second choice was right
                "accepted_by_position": list(self._accepted_by_position.values()),
                "ahead": {
                    "steps": self.ahead_hits.total(),
                    "hit_rate": self.ahead_hits[True] / max(1, self.ahead_hits.total()),
                },
                "by_source": {
                    source: {"drafted": count, "accepted": self._accepted_by_source[source]}
                    for source, count in self._drafted_by_source.items()
                },
            },
        }
