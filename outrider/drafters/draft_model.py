"""A smaller model with the target's tokenizer."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from outrider.drafters.base import MAX_PREFILL_PER_STEP, Drafter, DraftRequestState, DraftToken, Path
from outrider.drafters.from_logits import propose_from_logits
from outrider.drafters.kv_cache import CachedSequence, DraftKVCache
from outrider.drafters.passes import Node, PassItem, PassPacker
from outrider.errors import ConfigError
from outrider.kv_cache.prefix_cache import BlockTable
from outrider.pass_costs import PassCosts
from outrider.text.vocabulary import Vocabulary

if TYPE_CHECKING:
    from outrider.models.base import Runner

# Of a long prompt it prefills only the start and the end: as much as takes the time of this many decode passes.
_PREFILL_PASSES = 100
_MIN_PREFILL, _KEPT_START, _CUT_STRIDE = 768, 128, 256


class DraftModel(Drafter):
    name = "draft_model"

    def __init__(self, runner: "Runner") -> None:
        self.costs = PassCosts(runner.measure_passes(), runner.max_num_tokens)
        token_seconds = self.costs.token_seconds(runner.max_num_tokens - 1, 1)[0]
        self._max_prefill = max(_MIN_PREFILL, int(_PREFILL_PASSES * self.costs.seconds(1) / max(token_seconds, 1e-9)))
        self._runner = runner
        self._cache = DraftKVCache(runner, max_draft_tokens=runner.max_num_tokens // 2, keeps_accepted=True)

    def pair_with(self, vocabulary: Vocabulary) -> None:
        """Padding and control tokens may differ. Ordinary tokens must mean the same."""
        own = Vocabulary.from_model_info(self._runner.model_info)
        special_ids = own.special_ids | vocabulary.special_ids
        for token, (ours, theirs) in enumerate(zip(own.pieces, vocabulary.pieces, strict=False)):
            if ours and theirs and ours != theirs and token not in special_ids:
                raise ConfigError(
                    f"the draft model has another vocabulary than the target: token {token} is "
                    f"{own.text_of(token)!r} for one and {vocabulary.text_of(token)!r} for the other"
                )
        self._target_vocab_size = len(vocabulary.pieces)

    def num_uncomputed(self, request: DraftRequestState) -> int | None:
        cached = self._cached(request)
        num_tokens = len(cached.table.tokens)
        return num_tokens - self._cache.num_computed(cached) if num_tokens <= self._runner.max_model_len else None

    def forget(self, request: DraftRequestState) -> None:
        self._cache.free(request.key)

    def close(self) -> None:
        self._runner.close()

    def propose(self, nodes: Sequence[Node]) -> list[list[DraftToken]]:
        paths_of: dict[DraftRequestState, list[Path]] = {}
        for request, path in nodes:
            paths_of.setdefault(request, []).append(path)
        passes = PassPacker(self._runner.max_num_tokens, self._run)
        for request, paths in paths_of.items():
            cached = self._cached(request)
            if self._shares_pending_prefix(cached, passes.pending):
                passes.flush()
            tokens, paths = self._add_tokens(cached, paths)
            for seq in self._cache.allocate(cached, tokens, len(paths)) if tokens else ():
                verified = min(seq.num_slots, cached.last_position)
                seq.state = self._cache.prefixes.plan_state_update(cached.table, verified)
                passes.add(PassItem(request, seq, paths if seq.logits_indices else []))
        passes.flush()
        return [passes.proposals.get(node, []) for node in nodes]

    def _cached(self, request: DraftRequestState) -> CachedSequence:
        if request.key not in self._cache.sequences:
            # In strides, so that prompts which begin alike mostly have the same cut, and share their blocks.
            num_skipped = max(0, len(request.tokens) - self._max_prefill) // _CUT_STRIDE * _CUT_STRIDE
            table = BlockTable(request.tokens[:_KEPT_START], request.cache_salt)
            self._cache.sequences[request.key] = CachedSequence(table, num_skipped)
        return self._cache.sequences[request.key].catch_up(request.tokens)

    def _shares_pending_prefix(self, cached: CachedSequence, pending: list[PassItem]) -> bool:
        others = (self._cache.sequences[item.request.key].table for item in pending)
        return not cached.table.blocks and any(
            self._cache.prefixes.will_hit(cached.table, cached.last_position, other) for other in others
        )

    def _add_tokens(self, cached: CachedSequence, paths: list[Path]) -> tuple[list[int], list[Path]]:
        """The tokens to compute, and those of `paths` that they give logits for."""
        tokens = self._cache.add_committed(cached, MAX_PREFILL_PER_STEP) if paths[0] == () else []
        root: list[Path] = [()] if tokens and () in cached.slot_of_path else []
        added = self._cache.add_draft_tokens(cached, filter(None, paths))
        tokens += [path[-1] for path in added]
        return [token if token < self._runner.model_info.vocab_size else 0 for token in tokens], root + added

    def _run(self, items: list[PassItem], nodes: list[Node]) -> list[list[DraftToken]]:
        logits = self._runner.forward([item.seq for item in items])
        for item in items:
            self._cache.publish(item.request.key, item.seq)
        return propose_from_logits(nodes, logits, self._target_vocab_size)
