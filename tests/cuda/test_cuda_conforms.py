"""Whole requests through `LLM`. The interpreter is slow, so `outrider check --device cuda` has the other checks."""

from tests.support.conformance import conformance

subject, test_conformance = conformance("cuda", ["greedy", "penalties", "sampling", "draft_model", "trees", "grammar"])
