"""Prometheus metrics, under vLLM's names where it has the same one."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from outrider.client.handle import Handle
from outrider.errors import ServiceError
from outrider.server.handler import RequestHandler

STATUS_TIMEOUT_SECONDS = 5

_SECONDS = [base * 10.0**power for power in range(-3, 4) for base in (1, 2.5, 5, 7.5)]
_TOKENS = [base * 10**power for power in range(6) for base in (1, 2, 5)]
_Family = type[CounterMetricFamily | GaugeMetricFamily]


class Metrics:
    """The scheduler's counters cover the whole service. Those of single requests cover this server."""

    def __init__(self, handle: Handle) -> None:
        self._handle = handle
        self._labels = {"model_name": handle.info.model_name, "engine": "0"}
        self._registry = CollectorRegistry()
        self._registry.register(self)
        self._first_token = self._histogram("time_to_first_token_seconds", "Time to the first token.", _SECONDS)
        self._latency = self._histogram("e2e_request_latency_seconds", "Time to the last token.", _SECONDS)
        self._decode = self._histogram("request_decode_time_seconds", "Time from first token to last.", _SECONDS)
        self._per_token = self._histogram("request_time_per_output_token_seconds", "Mean time per token.", _SECONDS)
        self._prompt_size = self._histogram("request_prompt_tokens", "Tokens in a prompt.", _TOKENS)
        self._reply_size = self._histogram("request_generation_tokens", "Tokens in a reply.", _TOKENS)
        self._finished = self._counter("request_success", "Replies that ended.", "finished_reason")
        self._cache_queries = self._counter("prefix_cache_queries", "Prompt tokens looked up.").labels(**self._labels)
        self._cache_hits = self._counter("prefix_cache_hits", "Prompt tokens found cached.").labels(**self._labels)

    def render(self) -> bytes:
        """It waits for the scheduler."""
        return generate_latest(self._registry)

    def observe(self, handler: RequestHandler) -> None:
        for output in handler.outputs:
            for sample in output.outputs:
                self._finished.labels(**self._labels, finished_reason=sample.finish_reason or "abort").inc()
            timing, size = output.metrics, max(len(sample.token_ids) for sample in output.outputs)
            if size:
                self._first_token.observe(timing.time_to_first_token)
                self._cache_queries.inc(len(output.prompt_token_ids))
                self._cache_hits.inc(output.num_cached_tokens)
            if size and output.finished:
                self._latency.observe(timing.time_to_first_token + timing.decode_time)
                self._decode.observe(timing.decode_time)
                self._prompt_size.observe(len(output.prompt_token_ids))
                self._reply_size.observe(size)
                if size > 1:
                    self._per_token.observe(timing.decode_time / (size - 1))

    def collect(self) -> Iterator[Metric]:
        try:
            status = self._handle.status(STATUS_TIMEOUT_SECONDS)
        except ServiceError:
            status = None
        gauge, counter = partial(self._metric, GaugeMetricFamily), partial(self._metric, CounterMetricFamily)
        yield gauge("outrider:service_up", "Whether the scheduler answers.", status is not None)
        if status is None:
            return
        requests, cache, totals, drafts = (status[key] for key in ("requests", "cache", "totals", "speculation"))
        cache_use = cache["used_blocks"] / max(cache["blocks"], 1)
        yield gauge("vllm:num_requests_running", "Requests in prefill or decode.", requests["running"])
        yield gauge("vllm:num_requests_waiting", "Requests in the queue.", requests["waiting"])
        yield gauge("vllm:kv_cache_usage_perc", "The share of the KV cache in use, from 0 to 1.", cache_use)
        yield counter("vllm:prompt_tokens", "Prompt tokens prefilled.", totals["prompt_tokens"])
        yield counter("vllm:generation_tokens", "Tokens generated.", totals["generation_tokens"])
        yield counter("vllm:num_preemptions", "Requests put back in the queue.", totals["preemptions"])
        yield counter("vllm:spec_decode_num_drafts", "Drafts verified.", drafts["drafts"])
        yield counter("vllm:spec_decode_num_draft_tokens", "Draft tokens verified.", drafts["draft_tokens"])
        yield counter("vllm:spec_decode_num_accepted_tokens", "Draft tokens accepted.", drafts["accepted_tokens"])
        yield counter("outrider:steps", "Forward passes of the target model.", totals["steps"])
        by_position = dict.fromkeys(range(self._handle.info.max_draft_size), 0)
        by_position |= dict(enumerate(drafts["accepted_by_position"]))
        name = "vllm:spec_decode_num_accepted_tokens_per_pos"
        yield self._split(name, "Draft tokens accepted, by position in the draft.", "position", by_position)
        for kind in ("drafted", "accepted"):
            by_source = {source: counts[kind] for source, counts in drafts["by_source"].items()}
            yield self._split(f"outrider:{kind}_tokens", f"Tokens {kind}, by drafter.", "source", by_source)
        yield self._split("outrider:step_seconds", "Time in steps, by phase.", "phase", status["seconds"])

    def _split(self, name: str, description: str, label: str, totals: dict[Any, Any]) -> Metric:
        family = CounterMetricFamily(name, description, labels=[*self._labels, label])
        for key, total in totals.items():
            family.add_metric([*self._labels.values(), str(key)], total)
        return family

    def _metric(self, kind: _Family, name: str, description: str, value: float) -> Metric:
        family = kind(name, description, labels=list(self._labels))
        family.add_metric(list(self._labels.values()), value)
        return family

    def _counter(self, name: str, description: str, *labels: str) -> Counter:
        return Counter(f"vllm:{name}", description, [*self._labels, *labels], registry=self._registry)

    def _histogram(self, name: str, description: str, buckets: Sequence[float]) -> Histogram:
        histogram = Histogram(f"vllm:{name}", description, list(self._labels), buckets=buckets, registry=self._registry)
        return histogram.labels(**self._labels)
