"""A whole decoder pass as one program, with no Python between its operations."""

import itertools
from typing import Any

import numpy as np
import torch

from outrider.devices.cpu.cache import CpuCache
from outrider.devices.cpu.kernels import rowwise
from outrider.devices.cpu.kernels.formats import packed_input_bytes
from outrider.devices.cpu.kernels.program import Call, Program, ThreadPool
from outrider.devices.cpu.kernels.rotation import ROTATE
from outrider.devices.cpu.layers import Rowwise, linear_call, rowwise_call
from outrider.devices.cpu.memory import zero_pages
from outrider.devices.cpu.states import CpuStates
from outrider.models.batch import FlatBatch
from outrider.models.hidden_states import FINAL
from outrider.models.layout import DecoderLayout


def can_fuse(layout: DecoderLayout) -> bool:
    """Not if a stock norm or activation had no replacement."""
    return all(isinstance(part, Rowwise) for part in layout.rowwise_parts())


class FusedPass:
    def __init__(
        self,
        team: ThreadPool,
        layout: DecoderLayout,
        cache: CpuCache,
        max_num_tokens: int,
        states: CpuStates | None = None,
    ) -> None:
        self._team = team
        self._layout: Any = layout  # its modules are this backend's
        self._cache = cache
        self._states = states
        self._max_num_tokens = max_num_tokens
        head: Any = layout.head
        layers: Any = layout.layers
        self._hidden_size, self._vocab_size = head.in_features, head.out_features
        self._num_rows, self._num_wanted = np.zeros(1, np.int64), np.zeros(1, np.int64)
        self._wanted, self._positions = np.zeros(max_num_tokens, np.int64), np.zeros(max_num_tokens, np.int64)
        self._residual, self._wanted_residual = (self._buffer(layers[0].attention_out.padded_width) for _ in range(2))
        qkv_width = max(sum(part.padded_width for part in layer.qkv) for layer in layers)
        self._qkv = self._buffer(2 * qkv_width if states else qkv_width)  # a mixer works beside its inputs
        self._up = self._buffer(max(sum(part.padded_width for part in layer.up) for layer in layers))
        self._attended = self._buffer(max(layer.attention_out.in_features for layer in layers))
        self._logits = self._buffer(head.padded_width)
        self._inputs = zero_pages(
            packed_input_bytes(max_num_tokens, max(self._up.shape[1], self._qkv.shape[1], self._hidden_size))
        )
        self._rotations = None
        if layout.rotations:
            self._rotations = torch.cat([table.chunk(2, dim=1)[0] for table in layout.rotations], dim=1).numpy()
        self._program = Program(self._calls())

    def __call__(self, batch: FlatBatch) -> np.ndarray:
        num_rows, num_logits = len(batch.tokens), len(batch.logits_indices)
        embedded = self._layout.embed(torch.from_numpy(batch.tokens), torch.from_numpy(batch.positions))
        self._residual[:num_rows, : self._hidden_size] = embedded.numpy() / self._layout.branch_scale
        self._wanted[:num_logits], self._positions[:num_rows] = batch.logits_indices, batch.positions
        self._num_rows[0], self._num_wanted[0] = num_rows, num_logits
        self._cache.begin(batch)
        if self._states:
            self._states.begin(batch)
        self._team.run(self._program)
        if (aux_layer_ids := self._layout.aux_layer_ids) and self._layout.branch_scale != 1:
            aux_layer_ids.rows[:num_rows, [layer_id != FINAL for layer_id in aux_layer_ids.layers]] *= (
                self._layout.branch_scale
            )
        logits = self._logits[:num_logits, : self._vocab_size]
        if self._layout.logit_scale != 1:
            logits *= self._layout.logit_scale
        return logits

    def _buffer(self, width: int) -> np.ndarray:
        width += 16  # rows a power of two apart would compete for the same cache sets
        return zero_pages(4 * self._max_num_tokens * width).view(np.float32).reshape(self._max_num_tokens, width)

    def _calls(self) -> list[Call]:
        calls: list[Call] = []
        rows, residual, picks = self._num_rows, self._residual, None
        copy = Rowwise(self._team, rowwise.COPY)
        attention_layers, num_layers = itertools.count(), len(self._layout.layers)
        aux_layer_ids = self._layout.aux_layer_ids
        needs_all_rows = aux_layer_ids and not {FINAL, num_layers}.isdisjoint(aux_layer_ids.layers)
        for index, layer in enumerate(self._layout.layers):
            calls += self._tap(index, copy)
            calls += self._product(layer.attention_norm, residual, layer.qkv, self._qkv, rows)
            calls += self._mixing(layer.mixer) if layer.mixer else self._attention(next(attention_layers), layer)
            if index == num_layers - 1 and not needs_all_rows:  # from here on, only rows that need logits matter
                rows, residual, picks = self._num_wanted, self._wanted_residual, self._wanted
                ends = _ends(self._residual, residual)
                calls.append(rowwise_call(self._team, rowwise.COPY, self._hidden_size, rows=rows, picks=picks, **ends))
            calls += self._product(copy, self._attended, [layer.attention_out], residual, rows, adds=True, picks=picks)
            if not layer.up:
                continue
            calls += self._product(layer.mlp_norm, residual, layer.up, self._up, rows)
            gate = (
                4 * layer.up[0].padded_width
                if len(layer.up) > 1
                else 4 * (layer.up[0].out_features - layer.down.in_features)
            )
            calls += self._product(
                layer.activation, self._up, [layer.down], residual, rows, adds=True, multiplier_offset=gate
            )
        final_norm, picks = self._layout.final_norm, self._wanted if needs_all_rows else None
        calls += self._tap(num_layers, copy) + self._tap(FINAL, final_norm)
        return calls + self._product(
            final_norm, residual, [self._layout.head], self._logits, self._num_wanted, picks=picks
        )

    def _tap(self, layer: int, how: Rowwise) -> list[Call]:
        places = self._layout.aux_layer_ids.places_of(layer) if self._layout.aux_layer_ids else []
        return [
            self._on_residual(how, self._hidden_size, rows=self._num_rows, **_ends(self._residual, place.numpy()))
            for place in places
        ]

    def _on_residual(self, before: Rowwise, width: int, **arguments: Any) -> Call:
        """The residual is kept divided by the branches' scale. A norm of it differs only in its epsilon."""
        call = before.call(width, **arguments)
        call.record["epsilon"] /= self._layout.branch_scale**2
        return call

    def _product(
        self,
        before: Rowwise,
        source: np.ndarray,
        layers: Any,
        out: np.ndarray,
        rows: np.ndarray,
        adds: bool = False,
        **options: Any,
    ) -> list[Call]:
        packing = {
            "source": source,
            "source_stride": source.strides[0],
            "out": self._inputs,
            "format": layers[0].format,
        }
        return [
            self._on_residual(before, layers[0].in_features, rows=rows, **packing, **options),
            linear_call(layers, rows=rows, inputs=self._inputs, out=out, out_stride=out.strides[0], adds_to_out=adds),
        ]

    def _mixing(self, mixer: Any) -> list[Call]:
        """A row of `_qkv` holds gate, x and step, and then gets the convolved x, the step again and the scan's y."""
        assert self._states
        width, conv_width, num_heads = mixer.widths
        starts = itertools.accumulate([*mixer.widths, conv_width, num_heads], initial=0)
        gate, x, step, convolved, step_copy, y = (self._qkv[:, start:] for start in starts)
        rows, strides = self._num_rows, dict.fromkeys(("input_stride", "out_stride"), self._qkv.strides[0])
        group_size = width // len(mixer.group_norms)
        groups = (self._attended[:, start:] for start in range(0, width, group_size))
        to_y = y.ctypes.data - gate.ctypes.data
        return [
            *self._states.calls(mixer.conv, inputs=x, out=convolved, **strides),
            rowwise_call(self._team, rowwise.COPY, num_heads, rows=rows, **_ends(step, step_copy)),
            *self._states.calls(mixer.scan, inputs=convolved, out=y, **strides),
            mixer.silu.call(width, rows=rows, multiplier_offset=to_y, **_ends(gate, self._attended)),
            *(
                norm.call(group_size, rows=rows, **_ends(group, group))
                for norm, group in zip(mixer.group_norms, groups, strict=True)
            ),
        ]

    def _attention(self, index: int, layer: Any) -> list[Call]:
        spec, stride = self._cache.layers[index], self._qkv.strides[0]
        if len(layer.qkv) == 3:
            widths = [part.padded_width for part in layer.qkv[:2]]
        else:
            widths = [spec.num_heads * spec.head_size, spec.num_kv_heads * spec.head_size]
        queries, keys, values = (self._qkv[:, start:] for start in itertools.accumulate(widths, initial=0))
        preparing = [
            norm.call(spec.head_size, rows=self._num_rows, num_pieces=count, **_ends(heads, heads))
            for norm, heads, count in (
                (layer.query_norm, queries, spec.num_heads),
                (layer.key_norm, keys, spec.num_kv_heads),
            )
            if norm is not None
        ]
        rotations = self._rotations
        if rotations is not None and rotations.shape[1] < spec.head_size:
            shared = {
                "rows": self._num_rows,
                "positions": self._positions,
                "stride": stride,
                "head_size": spec.head_size,
            }
            shared |= {"rotations": rotations, "num_rotated": rotations.shape[1]}
            for heads, count in ((queries, spec.num_heads), (keys, spec.num_kv_heads)):
                preparing.append(Call(ROTATE, self._team.num_threads, 0, heads=heads, num_heads=count, **shared))
            rotations = None
        return preparing + self._cache.calls(
            index,
            queries=queries,
            keys=keys,
            values=values,
            query_stride=stride,
            key_stride=stride,
            value_stride=stride,
            out=self._attended,
            out_stride=self._attended.strides[0],
            rotations=rotations,
        )


def _ends(source: np.ndarray, out: np.ndarray) -> dict[str, Any]:
    return {"source": source, "source_stride": source.strides[0], "out": out, "out_stride": out.strides[0]}
