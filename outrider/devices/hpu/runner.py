"""A model, or a shard of one, on a Gaudi card with a paged cache. Every shape of a step is built at the start."""

import functools
import logging
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from outrider.devices.buckets import Buckets, Piece, Shape, ladder, next_rung, padded
from outrider.devices.compiled import CompiledRunner, find_misfit
from outrider.devices.hpu.bridge import Bridge
from outrider.devices.hpu.draft_head import HpuHeadRunner
from outrider.devices.hpu.inputs import move_inputs, pass_inputs
from outrider.devices.hpu.model import Decoder, Mover, Output, Reader
from outrider.devices.hpu.options import HpuOptions
from outrider.models.batch import SequenceInput
from outrider.models.checkpoint import ModelSpec
from outrider.models.collectives import LIBRARIES, TPGroup
from outrider.models.draft_head import DraftHead
from outrider.models.loading import load_model, read_model_info
from outrider.models.memory import check_weights_fit
from outrider.models.reference import DRAFTING, take_reference
from outrider.models.refusals import refusal, refusing
from outrider.models.sharding import shard_model
from outrider.protocol.messages import Capabilities

logger = logging.getLogger(__name__)

_MOVES_PER_CALL = 32


class HpuRunner(CompiledRunner):
    draft_width = 8

    @torch.no_grad()
    def __init__(self, spec: ModelSpec, config: Any, bridge: Bridge, group: TPGroup | None = None) -> None:
        """With a group this is one shard, and the others must make the same calls."""
        options, self._bridge = HpuOptions.of(spec), bridge
        self.model_info, self.max_num_tokens = read_model_info(spec, config), spec.max_num_batched_tokens
        check_weights_fit(spec, config, spec.tp_size * bridge.free_bytes(), widens=True)
        model = load_model(spec, config)
        if spec.dtype == "float32":
            model.float()
        dtype, mode = model.dtype, "lazy" if bridge.is_lazy else "eager"
        precision = str(dtype).removeprefix("torch.")
        numeric_class = f"hpu/{bridge.card_name}/{mode}/{precision}"
        if group:
            numeric_class += f"/{group.size} shards"
        self.capabilities = Capabilities(numeric_class, options.block_size, trees=True, is_invariant=False)
        # Beyond its context, a request has slots for the guesses of a tree.
        max_slots = self.model_info.max_model_len + self.max_num_tokens
        self._buckets = Buckets(options.shapes(spec.max_num_seqs, self.max_num_tokens, max_slots))
        self._row_counts = ladder(1, self.max_num_tokens, 2)
        self._spare_row = max(self.max_num_tokens, *(shape.batch * shape.rows for shape in self._buckets.shapes))
        with refusing(spec, config):
            reference = take_reference(model, self._trial_texts(), self.model_info.max_model_len)
            decoder = Decoder(model, self.model_info.max_model_len, reference.windows, spec.aux_layer_ids)
            if group:
                shard_model(model, group)
        linear = model.get_output_embeddings()
        bridge.place(nn.ModuleList([decoder, linear]))
        if group:  # the plan decides which heads are left, and only on the card can a shard run
            decoder.trace(bridge.upload(np.zeros((1, 1), np.int32)))
        block_bytes = options.block_size * decoder.slot_values * dtype.itemsize * spec.tp_size
        self.max_idle_blocks = spec.prefix_cache_bytes // block_bytes
        free = bridge.free_bytes()
        self.num_blocks = self._size_cache(spec, block_bytes, group.size * group.least(free) if group else free)
        caches = decoder.allocate((self.num_blocks + 1) * options.block_size, self._spare_row + 1)
        self._output = bridge.prepare(Output(linear, config, decoder.hidden))
        self._decoder, self._mover = bridge.prepare(decoder, has_collectives=bool(group)), bridge.prepare(Mover(caches))
        self._reader = bridge.prepare(Reader(decoder.features)) if spec.aux_layer_ids else None
        self._warm_up()
        if fault := self._find_fault(reference.logits, DRAFTING if spec.is_drafter else precision):
            raise refusal(spec, config, fault)

    @torch.no_grad()
    def forward(self, seqs: list[SequenceInput]) -> np.ndarray:
        """Logits come to the host in one copy. Masks and 64-bit noise are applied there, where they work."""
        for shape, pieces in self._buckets.passes(seqs):
            self._decode(shape, pieces)
        if num_logits := sum(len(seq.logits_indices) for seq in seqs):
            return self._logits(next_rung(self._row_counts, num_logits))[:num_logits]
        return np.empty((0, self.model_info.vocab_size), np.float32)

    @torch.no_grad()
    def move(self, moves: Sequence[tuple[int, int]]) -> None:
        spare_address = self.num_blocks * self.capabilities.block_size
        for first in range(0, len(moves), _MOVES_PER_CALL):
            addresses = move_inputs(moves[first : first + _MOVES_PER_CALL], _MOVES_PER_CALL, spare_address)
            self._mover(*map(self._bridge.upload, addresses))

    @torch.no_grad()
    def read_hidden_states(self, addresses: Sequence[int]) -> torch.Tensor:
        assert self._reader
        parts = []
        for first in range(0, len(addresses), self.max_num_tokens):
            part = addresses[first : first + self.max_num_tokens]
            size = next_rung(self._row_counts, len(part))
            parts.append(
                self._reader(self._bridge.upload(padded([part], (1, size), 0, np.int32)[0])).cpu()[: len(part)]
            )
        return torch.cat(parts)

    def _decode(self, shape: Shape, pieces: list[Piece]) -> None:
        inputs = pass_inputs(shape, pieces, self.capabilities.block_size, self.num_blocks, self._spare_row)
        self._decoder(*map(self._bridge.upload, inputs))

    def _logits(self, num_rows: int) -> np.ndarray:
        return self._output(self._bridge.upload(np.arange(num_rows, dtype=np.int32))).cpu().numpy()

    def _warm_up(self) -> None:
        logger.info("warming up %d shapes", len(self._buckets.shapes))
        with self._bridge.warming_up():
            for shape in reversed(self._buckets.shapes):  # the largest first, so that too little memory shows soon
                self._decode(shape, [])
            self.move([(0, 0)])
            for size in self._row_counts:
                self._logits(size)
                if self._reader:
                    self.read_hidden_states([0] * size)


def _find_experts(config: Any) -> str | None:
    counts = (
        getattr(config.get_text_config(), key, 0) for key in ("num_local_experts", "num_experts", "n_routed_experts")
    )
    return "it is a mixture of experts, whose shapes depend on the tokens" if any(counts) else None


def _open_bridge(spec: ModelSpec, config: Any) -> Bridge:
    if misfit := find_misfit(spec, config) or _find_experts(config):
        raise refusal(spec, config, misfit)
    return Bridge()


def create(spec: ModelSpec, config: Any) -> HpuRunner:
    return HpuRunner(spec, config, _open_bridge(spec, config))


def create_head(spec: ModelSpec, head: DraftHead) -> HpuHeadRunner:
    return HpuHeadRunner(spec, head, Bridge())


def prepare_rank(spec: ModelSpec, config: Any) -> tuple[str, Callable[[TPGroup], HpuRunner]]:
    bridge = _open_bridge(spec, config)
    bridge.check_shards(spec.tp_size)
    LIBRARIES["hccl"] = bridge.join
    return "hccl", functools.partial(HpuRunner, spec, config, bridge)
