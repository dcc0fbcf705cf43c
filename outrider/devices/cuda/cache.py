"""The paged KV cache."""

import functools
from collections.abc import Sequence

import numpy as np
import torch
import triton
from torch import Tensor

from outrider.devices.cuda.kernels import attention
from outrider.devices.cuda.kernels.common import launch
from outrider.devices.cuda.layers import Norm, as_rows
from outrider.devices.cuda.tables import Table, upload
from outrider.kv_cache.block_pool import slot_address
from outrider.models.backend import AttentionSpec
from outrider.models.batch import FlatBatch, SequenceInput, collapse_moves

BLOCK_SIZE: int = attention.BLOCK_SIZE.value
_NUM_SPLITS: int = attention.NUM_SPLITS.value
_LANES = 64  # queries in a tile: sixteen rows, if four heads share a key
_MIN_LONG_ROWS = 513  # from which one program computes all splits of a Q block
_TILE_BYTES = 1 << 14  # of keys
_MAX_PARALLEL = 32  # Q blocks; a grid for every row would mostly start programs that have no work
_VALUES_PER_PROGRAM = 512


def _page_width(layers: Sequence[AttentionSpec]) -> int:
    return 16 * triton.cdiv(max((layer.head_size for layer in layers), default=1), 16)


def _num_pages(layers: Sequence[AttentionSpec]) -> int:
    """Without attention, a block only names a prefix."""
    return max(1, 2 * sum(layer.num_kv_heads for layer in layers))


def block_bytes(layers: Sequence[AttentionSpec], dtype: torch.dtype) -> int:
    return _num_pages(layers) * BLOCK_SIZE * _page_width(layers) * dtype.itemsize


class CudaCache:
    """[pages, slots, head size], with a page for the keys and one for the values of each head of each layer."""

    def __init__(
        self, device: torch.device, dtype: torch.dtype, layers: Sequence[AttentionSpec], num_blocks: int, max_slots: int
    ) -> None:
        self.layers = layers
        self.table = Table(device)
        self._max_slots = max_slots
        shape = (_num_pages(layers), num_blocks * BLOCK_SIZE, _page_width(layers))
        self._memory = torch.empty(shape, dtype=dtype, device=device)  # no slot is read before it is written
        self._pages = self._memory.split([2 * layer.num_kv_heads for layer in layers]) if layers else ()
        group = max((layer.num_heads // layer.num_kv_heads for layer in layers), default=1)
        self._lanes = max(_LANES, triton.next_power_of_2(group))
        self._q_block_size = self._lanes // group

    def begin(self, batch: FlatBatch) -> None:
        positions = batch.positions.tolist()
        rows: list[int] = []
        q_blocks: list[int] = []
        lists: list[int] = []
        lists_start, first_row = attention.HEADER.value + attention.ROW_FIELDS.value * len(positions), 0
        for seq in batch.seqs:
            num_rows, blocks, blocks_start = len(seq.tokens), seq.blocks, lists_start + len(lists)
            assert seq.num_slots <= min(self._max_slots, len(blocks) * BLOCK_SIZE)  # the kernels check no bounds
            lists += blocks
            trunk, paths = _paths(seq)
            for row, slot in enumerate(range(seq.first_slot, seq.num_slots), first_row):
                address = slot_address(blocks, slot, BLOCK_SIZE)
                rows += (positions[row], address, lists_start + len(lists))
                lists += paths.get(slot, ())
            for row in range(first_row, first_row + num_rows, self._q_block_size):
                own = positions[row : min(row + self._q_block_size, first_row + num_rows)]
                q_blocks += (row, len(own), min(own), max(own), trunk, blocks_start)
            first_row += num_rows
        header = [first_row, len(q_blocks) // attention.Q_BLOCK_FIELDS.value, lists_start + len(lists)]
        self.table.write(header + rows + lists + q_blocks)

    def attend(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        joined = as_rows(torch.cat([queries, keys, values], dim=1).flatten(1))
        return self.attend_parts(layer, joined[:, None], torch.float32).view(queries.shape)

    def attend_parts(
        self,
        layer: int,
        parts: Tensor,
        dtype: torch.dtype,
        norms: tuple[Norm, Norm] | None = None,
        rotations: tuple[Tensor, Tensor] | None = None,
        is_long: bool | None = None,
    ) -> Tensor:
        """[rows, parts, queries + keys + values] -> [rows, queries]. The norms are of each query and each key."""
        spec, pages, table = self.layers[layer], self._pages[layer], self.table.words
        if is_long is None:
            is_long = len(parts) >= _MIN_LONG_ROWS and _sums_alike(spec, pages.device, pages.dtype, self._lanes)
        (num_rows, num_parts, _), (_, num_slots, page_width) = parts.shape, pages.shape
        padded = max(16, triton.next_power_of_2(spec.head_size))
        heads = max(1, _VALUES_PER_PROGRAM // padded)
        keys = max(16, min(64, _TILE_BYTES // (padded * pages.itemsize)))
        shape = (spec.num_heads, spec.num_kv_heads, spec.head_size, page_width)

        queries = pages.new_empty((num_rows, spec.num_heads, spec.head_size))
        gains, epsilon = ((norms[0].gain, norms[1].gain), norms[0].epsilon) if norms else ((None, None), 0.0)
        grid = (num_rows, triton.cdiv(spec.num_heads + 2 * spec.num_kv_heads, heads))
        arguments = (parts, *gains, *(rotations or (None, None)), table, queries, pages, num_slots, float(epsilon))
        num_rotated = rotations[0].shape[1] if rotations else 0
        launch(attention.store_kv, grid, *arguments, num_parts, num_rotated, *shape, heads, padded)

        out = parts.new_empty((num_rows, spec.num_heads * spec.head_size), dtype=dtype)
        options = (num_slots, float(spec.scale), spec.window or 0, spec.softcap or 0, *shape, self._lanes, keys, padded)
        if is_long:
            q_blocks = (triton.cdiv(num_rows, self._q_block_size), spec.num_kv_heads)
            launch(attention.attend, q_blocks, queries, pages, table, None, None, out, *options, num_stages=2)
            return out

        sums, weights = (parts.new_empty((num_rows, spec.num_heads, _NUM_SPLITS, width)) for width in (padded, 2))
        num_splits = min(_NUM_SPLITS, triton.cdiv(self._max_slots, keys))  # the others would never get a tile
        splits = (min(num_rows, _MAX_PARALLEL), spec.num_kv_heads, num_splits)
        launch(attention.attend, splits, queries, pages, table, sums, weights, None, *options, num_stages=2)
        grid = (num_rows, triton.cdiv(spec.num_heads, heads))
        launch(attention.merge, grid, sums, weights, table, out, spec.num_heads, spec.head_size, heads, keys, padded)
        return out

    def move(self, moves: Sequence[tuple[int, int]]) -> None:
        if moves:
            sources, targets = upload(np.array(collapse_moves(moves)), self._memory.device)
            self._memory.index_copy_(1, targets, self._memory.index_select(1, sources))


@functools.cache
def _sums_alike(spec: AttentionSpec, device: torch.device, dtype: torch.dtype, lanes: int) -> bool:
    """Whether the compiler gave both forms of the kernel one order of sums, which it does not promise."""
    num_blocks, width = 5, (spec.num_heads + 2 * spec.num_kv_heads) * spec.head_size
    num_rows = num_blocks * BLOCK_SIZE
    cache = CudaCache(device, dtype, [spec], num_blocks, num_rows)
    cache._lanes = lanes
    cache.begin(FlatBatch([SequenceInput([0] * num_rows, 0, range(num_blocks), ())]))
    parts = torch.randn(num_rows, 1, width, generator=torch.Generator().manual_seed(0)).to(device)
    short, long = (cache.attend_parts(0, parts, torch.float32, is_long=each).cpu() for each in (False, True))
    return torch.equal(short, long)


def _paths(seq: SequenceInput) -> tuple[int, dict[int, list[int]]]:
    """The length of the trunk, and for each slot past it, its ancestors past it and itself. A chain is all trunk."""
    trunk = seq.num_slots - len(seq.tree)
    if all(parent == slot - 1 for slot, parent in enumerate(seq.tree, trunk)):
        return seq.num_slots, {}
    paths: dict[int, list[int]] = {}
    for slot, parent in enumerate(seq.tree, trunk):
        paths[slot] = [*paths.get(parent, ()), slot]
    return trunk, paths
