"""Drafts with any draft head. A draft token needs its parent's state, so each depth takes one forward pass."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from outrider.drafters.base import MAX_PREFILL_PER_STEP, Drafter, DraftRequestState, DraftToken, Path
from outrider.drafters.from_logits import propose_from_logits
from outrider.drafters.kv_cache import CachedSequence, DraftKVCache
from outrider.drafters.learned.files import Files
from outrider.drafters.learned.loading import read_head
from outrider.drafters.learned.target import Target
from outrider.drafters.passes import Node, PassItem, PassPacker
from outrider.drafters.spec import DrafterSpec, LoadHead
from outrider.kv_cache.prefix_cache import BlockTable
from outrider.models.batch import SequenceInput
from outrider.models.draft_head import HeadRunner
from outrider.models.hidden_states import STORED
from outrider.pass_costs import PassCosts


class HeadDrafter(Drafter):
    """The head's input at position p is the target's hidden states at p, and the token after p."""

    def __init__(self, name: str, runner: HeadRunner) -> None:
        self.name = name
        self.costs = PassCosts(runner.measure_passes(), runner.max_num_tokens)
        self.hidden_state_need = "all" if runner.head.attention else "last"
        self._runner = runner
        self._states: dict[int, dict[Path, Tensor]] = {}
        self._cache: DraftKVCache | None = None
        if runner.head.attention:  # accepted tokens are computed again, from the target's real hidden states
            self._cache = DraftKVCache(runner, max_draft_tokens=runner.max_num_tokens, keeps_accepted=False)

    def first_uncomputed(self, request: DraftRequestState) -> int:
        last = len(request.tokens) - 2
        return min(self._cache.num_computed(_cached(self._cache, request)), last) if self._cache else last

    def num_uncomputed(self, request: DraftRequestState) -> int | None:
        first, received = self.first_uncomputed(request), request.hidden_states
        return len(request.tokens) - 1 - first if received.start <= first < received.end else None

    def forget(self, request: DraftRequestState) -> None:
        self._states.pop(request.key, None)
        if self._cache:
            self._cache.free(request.key)

    def propose(self, nodes: Sequence[Node]) -> list[list[DraftToken]]:
        by_depth: dict[int, dict[DraftRequestState, list[Path]]] = defaultdict(lambda: defaultdict(list))
        for request, path in nodes:
            by_depth[len(path)][request].append(path)
        passes = PassPacker(self._runner.max_num_tokens, self._run)
        for depth in sorted(depth for depth in by_depth if depth < self._runner.head.max_depth):
            for request, paths in by_depth[depth].items():
                for item in self._branches(request, paths) if depth else self._root(request):
                    passes.add(item)
            passes.flush()
        return [passes.proposals.get(node, []) for node in nodes]

    def _root(self, request: DraftRequestState) -> Iterator[PassItem]:
        self._states[request.key] = {}
        if self.num_uncomputed(request) is None:  # another request has just evicted its cached prefix
            return
        first, received = self.first_uncomputed(request), request.hidden_states
        if self._cache:
            cached = _cached(self._cache, request)
            tokens = self._cache.add_committed(cached, min(MAX_PREFILL_PER_STEP, received.end - first))
            seqs = self._cache.allocate(cached, tokens, int(() in cached.slot_of_path)) if tokens else []
        else:
            seqs = [_uncached(request.tokens[-1:])]
        for seq in seqs:
            end = first + len(seq.tokens)
            hidden_states = torch.frombuffer(received.read(first, end), dtype=STORED).view(end - first, -1)
            yield PassItem(request, seq, [()] if seq.logits_indices else [], hidden_states)
            first = end

    def _branches(self, request: DraftRequestState, paths: list[Path]) -> Iterator[PassItem]:
        states, cache = self._states.get(request.key, {}), self._cache
        paths = [path for path in paths if path[:-1] in states]
        if cache and paths:
            paths = cache.add_draft_tokens(cache.sequences[request.key], paths)
        if tokens := [path[-1] for path in paths]:
            seq = cache.allocate(cache.sequences[request.key], tokens, len(tokens))[0] if cache else _uncached(tokens)
            yield PassItem(request, seq, paths, torch.stack([states[path[:-1]] for path in paths]))

    def _run(self, items: list[PassItem], nodes: list[Node]) -> list[list[DraftToken]]:
        depth = len(nodes[0][1]) if nodes else 0  # all have one depth, and only a prefill needs no logits
        inputs = torch.cat([item.hidden_states for item in items])
        states, logits = self._runner.run([item.seq for item in items], inputs, self._runner.head.stage_of(depth))
        for (request, path), state in zip(nodes, states, strict=True):
            self._states[request.key][path] = state
        if self._cache and not depth:
            for item in items:
                self._cache.publish(item.request.key, item.seq)
        return propose_from_logits(nodes, logits, None)


def _cached(cache: DraftKVCache, request: DraftRequestState) -> CachedSequence:
    if request.key not in cache.sequences:  # the first token has no slot, yet affects all hidden states
        salt = ascii((request.tokens[0], request.cache_salt))
        cache.sequences[request.key] = CachedSequence(BlockTable([], salt), num_skipped=1)
    return cache.sequences[request.key].catch_up(request.tokens)


def _uncached(tokens: list[int]) -> SequenceInput:
    return SequenceInput(tokens, first_slot=0, blocks=(), logits_indices=range(len(tokens)))


def create(method: str, spec: DrafterSpec, load_head: LoadHead) -> Drafter:
    assert spec.model
    target = Target(spec.target)
    head = read_head(method, Files(spec.model.checkpoint), target)
    return HeadDrafter(method, load_head(spec.model, head, target.whole_config))
