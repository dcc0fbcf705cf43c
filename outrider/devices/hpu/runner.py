"""A model, or a shard of one, on a Gaudi card with a paged KV cache. Every shape of a step is built at the start."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from outrider.devices.buckets import BucketedRunner, Piece, Shape, padded
from outrider.devices.hpu.bridge import Bridge
from outrider.devices.hpu.inputs import pass_inputs
from outrider.devices.hpu.model import Decoder, Mover, Output, Reader
from outrider.devices.hpu.programs import Programs
from outrider.models.batch import SequenceInput, collapse_moves
from outrider.models.checkpoint import ModelSpec
from outrider.models.collectives import TPGroup
from outrider.models.loading import check_weights_fit, load_model, read_model_info
from outrider.models.reference import DRAFTING, take_reference
from outrider.models.refusals import refusal, refusing
from outrider.models.sharding import shard_model

_MOVES_PER_CALL = 32


class HpuRunner(BucketedRunner):
    draft_width = 8

    @torch.no_grad()
    def __init__(self, spec: ModelSpec, config: Any, bridge: Bridge, group: TPGroup | None = None) -> None:
        """With a group this is one tensor-parallel rank, and the others must make the same calls."""
        self.model_info, self.max_num_tokens = read_model_info(spec, config), spec.max_num_batched_tokens
        self._programs = Programs(spec, bridge, self.max_slots, row_factor=2)
        check_weights_fit(spec, config, spec.tp_size * bridge.free_bytes(), widens=True)
        model = load_model(spec, config)
        if spec.dtype == "float32":
            model.float()
        dtype = model.dtype
        precision = str(dtype).removeprefix("torch.")
        self.capabilities = self._programs.capabilities(f"{precision}/{group.size} shards" if group else precision)
        block_size, shapes = self.capabilities.block_size, self._programs.buckets.shapes
        self._spare_row = max(self.max_num_tokens, *(shape.batch * shape.tokens for shape in shapes))
        with refusing(spec, config):
            reference = take_reference(model, self._trial_texts(), self.max_model_len)
            decoder = Decoder(model, self.max_model_len, reference.windows, spec.aux_layer_ids)
            if group:
                shard_model(model, group)
        lm_head = model.get_output_embeddings()
        bridge.place(nn.ModuleList([decoder, lm_head]))
        if group:  # sharding changes the number of attention heads, and a rank can run only on its card
            decoder.trace(bridge.upload(np.zeros((1, 1), np.int32)))
        block_bytes = block_size * decoder.slot_values * dtype.itemsize * spec.tp_size
        free = bridge.free_bytes()
        self._size_cache(spec, block_bytes, group.size * group.least(free) if group else free)
        caches = decoder.allocate((self.num_blocks + 1) * block_size, self._spare_row + 1)
        self._output = bridge.prepare(Output(lm_head, config, decoder.hidden))
        self._decoder, self._mover = bridge.prepare(decoder, has_collectives=bool(group)), bridge.prepare(Mover(caches))
        self._reader = bridge.prepare(Reader(decoder.aux_states)) if spec.aux_layer_ids else None
        self._programs.warm_up(self._decode, self._warm_up_rows)
        if fault := self._find_fault(reference.logits, DRAFTING if spec.is_drafter else precision):
            raise refusal(spec, config, fault)

    @torch.no_grad()
    def forward(self, seqs: list[SequenceInput]) -> np.ndarray:
        """Logits come to the host in one copy. Masks and 64-bit noise are applied there, where they work."""
        for shape, pieces in self._programs.buckets.passes(seqs):
            self._decode(shape, pieces)
        if num_logits := sum(len(seq.logits_indices) for seq in seqs):
            return self._logits(num_logits)
        return np.empty((0, self.model_info.vocab_size), np.float32)

    @torch.no_grad()
    def move(self, moves: Sequence[tuple[int, int]]) -> None:
        spare_address = self.num_blocks * self.capabilities.block_size
        for part in itertools.batched(moves, _MOVES_PER_CALL):
            sources, targets = padded(collapse_moves(part), (2, _MOVES_PER_CALL), spare_address, np.int32)
            self._programs.run(self._mover, sources, targets)

    @torch.no_grad()
    def read_hidden_states(self, addresses: Sequence[int]) -> torch.Tensor:
        assert self._reader
        parts = (np.array(part, np.int32) for part in itertools.batched(addresses, self.max_num_tokens))
        return torch.cat([self._programs.run_rows(self._reader, part) for part in parts])

    def _decode(self, shape: Shape, pieces: Sequence[Piece] = ()) -> None:
        inputs = pass_inputs(shape, pieces, self.capabilities.block_size, self.num_blocks, self._spare_row)
        self._programs.run(self._decoder, *inputs)

    def _logits(self, count: int) -> np.ndarray:
        return self._programs.run_rows(self._output, np.arange(count, dtype=np.int32)).numpy()

    def _warm_up_rows(self, count: int) -> None:
        self.move([(0, 0)])
        self._logits(count)
        if self._reader:
            self.read_hidden_states([0] * count)
