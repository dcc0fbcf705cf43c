"""The paged KV cache."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from outrider.devices.cpu.kernels import attention, formats
from outrider.devices.cpu.kernels.attention import PAGE_TOKENS
from outrider.devices.cpu.kernels.isa import PANEL
from outrider.devices.cpu.kernels.program import Call, Program, ThreadPool
from outrider.devices.cpu.layers import as_rows
from outrider.devices.cpu.memory import zero_pages
from outrider.models.backend import AttentionSpec
from outrider.models.batch import FlatBatch

_TASKS_PER_THREAD = 4


def _padded_head_size(layers: Sequence[AttentionSpec]) -> int:
    return formats.round_up(max((layer.head_size for layer in layers), default=1), 32)


def _page_bytes(layers: Sequence[AttentionSpec], key_format: int) -> int:
    return 2 * PAGE_TOKENS * _padded_head_size(layers) * formats.WEIGHT_BYTES[key_format]


def _num_pages(layers: Sequence[AttentionSpec]) -> int:
    """Without attention, a block is one untouched page, which only identifies a prefix in the prefix cache."""
    return max(1, sum(layer.num_kv_heads for layer in layers))


def block_bytes(layers: Sequence[AttentionSpec], key_format: int) -> int:
    return _num_pages(layers) * _page_bytes(layers, key_format)


class CpuCache:
    """A block holds a page for each KV head of each layer, so the blocks in use are one compact region."""

    def __init__(
        self, pool: ThreadPool, layers: Sequence[AttentionSpec], key_format: int, num_blocks: int, max_slots: int
    ) -> None:
        self.layers = layers
        self._pool = pool
        self._key_format = key_format
        self._max_slots = max_slots
        self._memory = zero_pages(num_blocks * block_bytes(layers, key_format))
        num_pages = _num_pages(layers)
        words = self._memory.view(np.int32).reshape(num_blocks, num_pages, 2, -1)
        steps = words.view(np.int16) if key_format == formats.BFLOAT16 else words
        self._keys = steps[:, :, 0].reshape(num_blocks, num_pages, PAGE_TOKENS // PANEL, -1, PANEL)
        value_panels = _padded_head_size(layers) // PANEL
        self._values = words[:, :, 1].reshape(num_blocks, num_pages, value_panels, PAGE_TOKENS, -1)
        self._batch = np.zeros(1, attention.BATCH)
        self._batch_arrays: tuple[np.ndarray, ...] = ()  # kept alive while `_batch` holds their addresses
        self._programs = [Program(self.calls(layer)) for layer in range(len(layers))]

    def calls(self, layer: int, **arguments: Any) -> list[Call]:
        spec, padded_size = self.layers[layer], _padded_head_size(self.layers)
        page_bytes = _page_bytes(self.layers, self._key_format)
        arguments |= {
            "batch": self._batch,
            "num_heads": spec.num_heads,
            "num_kv_heads": spec.num_kv_heads,
            "head_size": spec.head_size,
            "padded_head_size": padded_size,
            "pages": self._memory[page_bytes * sum(earlier.num_kv_heads for earlier in self.layers[:layer]) :],
            "block_bytes": block_bytes(self.layers, self._key_format),
            "page_bytes": page_bytes,
            "key_format": self._key_format,
            "window": spec.window,
            "scale": spec.scale,
            "softcap": spec.softcap,
        }
        scratch_bytes, num_threads = attention.scratch_bytes(padded_size, self._max_slots), self._pool.num_threads
        attend = attention.attend_kernel(self._key_format)
        return [
            Call(attention.STORE_KV, num_threads, scratch_bytes, **arguments),
            Call(attend, _TASKS_PER_THREAD * num_threads, scratch_bytes, **arguments),
        ]

    def begin(self, batch: FlatBatch) -> None:
        lists = np.array([number for seq in batch.seqs for part in (seq.blocks, seq.tree) for number in part])
        records, address, first_token = [], lists.ctypes.data, 0
        for seq in batch.seqs:
            num_tokens, num_slots = len(seq.tokens), seq.num_slots
            # The kernels check no bounds.
            assert num_tokens > 0 and num_slots <= min(self._max_slots, len(seq.blocks) * PAGE_TOKENS)
            parents = address + 8 * len(seq.blocks)
            records.append((first_token, num_tokens, num_slots, num_slots - len(seq.tree), address, parents))
            address, first_token = parents + 8 * len(seq.tree), first_token + num_tokens
        sequences = np.array(records, attention.SEQUENCE)
        self._batch_arrays = (lists, sequences, batch.positions)
        self._batch[0] = (len(records), sequences.ctypes.data, batch.positions.ctypes.data)

    def attend(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        out = torch.empty(queries.shape, dtype=torch.float32)
        queries, keys, values = (as_rows(heads.flatten(1)) for heads in (queries, keys, values))
        for call in self._programs[layer].calls:
            call.update(
                queries=queries.data_ptr(),
                query_stride=4 * queries.stride(0),
                keys=keys.data_ptr(),
                key_stride=4 * keys.stride(0),
                values=values.data_ptr(),
                value_stride=4 * values.stride(0),
                out=out.data_ptr(),
                out_stride=4 * out.stride(0),
            )
        self._pool.run(self._programs[layer])
        return out

    def move(self, moves: Sequence[tuple[int, int]]) -> None:
        for source, target in moves:
            (from_block, from_slot), (to_block, to_slot) = divmod(source, PAGE_TOKENS), divmod(target, PAGE_TOKENS)
            key = self._keys[from_block, :, from_slot // PANEL, :, from_slot % PANEL].copy()
            self._keys[to_block, :, to_slot // PANEL, :, to_slot % PANEL] = key
            self._values[to_block, :, :, to_slot] = self._values[from_block, :, :, from_slot]
