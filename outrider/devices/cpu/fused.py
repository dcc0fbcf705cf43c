"""A whole forward pass as one program, with no Python between its operations."""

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
    """Not if an HF norm or activation had no replacement."""
    return all(isinstance(part, Rowwise) for part in layout.rowwise_parts())


class FusedPass:
    def __init__(
        self, pool: ThreadPool, layout: DecoderLayout, cache: CpuCache, max_num_tokens: int, states: CpuStates | None
    ) -> None:
        self._pool = pool
        self._layout: Any = layout  # its modules are this backend's
        self._cache = cache
        self._states = states
        self._max_num_tokens = max_num_tokens
        lm_head: Any = layout.lm_head
        layers: Any = layout.layers
        self._hidden_size, self._vocab_size = lm_head.in_features, lm_head.out_features
        self._num_tokens, self._num_logits = np.zeros(1, np.int64), np.zeros(1, np.int64)
        self._logits_indices, self._positions = np.zeros((2, max_num_tokens), np.int64)
        self._residual, self._logits_residual = (self._buffer(layers[0].attention_out.padded_width) for _ in range(2))
        qkv_width = max(sum(part.padded_width for part in layer.qkv) for layer in layers)
        self._qkv = self._buffer(2 * qkv_width if states else qkv_width)  # a mixer works beside its inputs
        self._up = self._buffer(max(sum(part.padded_width for part in layer.up) for layer in layers))
        self._attended = self._buffer(max(layer.attention_out.in_features for layer in layers))
        self._logits = self._buffer(lm_head.padded_width)
        max_depth = max(self._up.shape[1], self._qkv.shape[1], self._hidden_size)
        self._inputs = zero_pages(packed_input_bytes(max_num_tokens, max_depth))
        self._rotations = None
        if layout.rotations:
            self._rotations = torch.cat([table.chunk(2, dim=1)[0] for table in layout.rotations], dim=1).numpy()
        self._program = Program(self._calls())

    def __call__(self, batch: FlatBatch) -> np.ndarray:
        num_tokens, num_logits = len(batch.tokens), len(batch.logits_indices)
        embedded = self._layout.embed(torch.from_numpy(batch.tokens), torch.from_numpy(batch.positions))
        self._residual[:num_tokens, : self._hidden_size] = embedded.numpy() / self._layout.branch_scale
        self._logits_indices[:num_logits], self._positions[:num_tokens] = batch.logits_indices, batch.positions
        self._num_tokens[0], self._num_logits[0] = num_tokens, num_logits
        self._cache.begin(batch)
        if self._states:
            self._states.begin(batch)
        self._pool.run(self._program)
        if (saved := self._layout.aux_buffer) and self._layout.branch_scale != 1:
            saved.states[:num_tokens, [layer_id != FINAL for layer_id in saved.layer_ids]] *= self._layout.branch_scale
        logits = self._logits[:num_logits, : self._vocab_size]
        if self._layout.logit_scale != 1:
            logits *= self._layout.logit_scale
        return logits

    def _buffer(self, width: int) -> np.ndarray:
        width += 16  # rows a power of two apart would compete for the same cache sets
        return zero_pages(4 * self._max_num_tokens * width).view(np.float32).reshape(self._max_num_tokens, width)

    def _calls(self) -> list[Call]:
        calls: list[Call] = []
        rows, residual, indices = self._num_tokens, self._residual, None
        copy = Rowwise(self._pool, rowwise.COPY)
        attention_layers, num_layers = itertools.count(), len(self._layout.layers)
        saved = self._layout.aux_buffer
        saves_last_layer = saved and not {FINAL, num_layers}.isdisjoint(saved.layer_ids)
        for index, layer in enumerate(self._layout.layers):
            calls += self._save_hidden_states(index, copy)
            calls += self._matmul(layer.attention_norm, residual, layer.qkv, self._qkv, rows)
            calls += self._mixing(layer.mixer) if layer.mixer else self._attention(next(attention_layers), layer)
            if index == num_layers - 1 and not saves_last_layer:  # the rest is only for the tokens that need logits
                rows, residual, indices = self._num_logits, self._logits_residual, self._logits_indices
                calls.append(copy.call(self._hidden_size, rows=rows, indices=indices, **_io(self._residual, residual)))
            calls += self._matmul(copy, self._attended, [layer.attention_out], residual, rows, indices=indices)
            if not layer.up:
                continue
            calls += self._matmul(layer.mlp_norm, residual, layer.up, self._up, rows)
            # The gate's width: the values that multiply it come next. It is 0 in an MLP without a gate.
            gate = layer.up[0].padded_width if len(layer.up) > 1 else layer.up[0].out_features - layer.down.in_features
            calls += self._matmul(layer.activation, self._up, [layer.down], residual, rows, multiplier_offset=4 * gate)
        norm, lm_head = self._layout.final_norm, self._layout.lm_head
        calls += self._save_hidden_states(num_layers, copy) + self._save_hidden_states(FINAL, norm)
        indices = self._logits_indices if saves_last_layer else None
        return calls + self._matmul(norm, residual, [lm_head], self._logits, self._num_logits, indices=indices)

    def _save_hidden_states(self, layer_id: int, transform: Rowwise) -> list[Call]:
        outs = self._layout.aux_buffer.outputs_of(layer_id) if self._layout.aux_buffer else []
        return [
            self._on_residual(transform, self._hidden_size, rows=self._num_tokens, **_io(self._residual, out.numpy()))
            for out in outs
        ]

    def _on_residual(self, before: Rowwise, width: int, **arguments: Any) -> Call:
        """The residual is kept divided by the branches' scale. A norm of it differs only in its epsilon."""
        call = before.call(width, **arguments)
        call.record["epsilon"] /= self._layout.branch_scale**2
        return call

    def _matmul(
        self, before: Rowwise, source: np.ndarray, layers: Any, out: np.ndarray, rows: np.ndarray, **options: Any
    ) -> list[Call]:
        """Applies `before` to `source`, and multiplies the result by the layers' weights."""
        adds = out is self._residual or out is self._logits_residual  # any other buffer is overwritten
        options |= {"source": source, "source_stride": source.strides[0], "out": self._inputs}
        return [
            self._on_residual(before, layers[0].in_features, rows=rows, format=layers[0].format, **options),
            linear_call(layers, rows=rows, inputs=self._inputs, out=out, out_stride=out.strides[0], adds_to_out=adds),
        ]

    def _mixing(self, mixer: Any) -> list[Call]:
        """A row of `_qkv` holds gate, x and step, and then gets the convolved x, the step again and the scan's y."""
        assert self._states
        width, conv_width, num_heads = mixer.widths
        starts = itertools.accumulate([*mixer.widths, conv_width, num_heads], initial=0)
        gate, x, step, convolved, step_copy, y = (self._qkv[:, start:] for start in starts)
        rows, strides = self._num_tokens, dict.fromkeys(("input_stride", "out_stride"), self._qkv.strides[0])
        group_size = width // len(mixer.group_norms)
        groups = (self._attended[:, start:] for start in range(0, width, group_size))
        to_y = y.ctypes.data - gate.ctypes.data
        return [
            *self._states.calls(mixer.conv, inputs=x, out=convolved, **strides),
            rowwise_call(self._pool, rowwise.COPY, num_heads, rows=rows, **_io(step, step_copy)),
            *self._states.calls(mixer.scan, inputs=convolved, out=y, **strides),
            mixer.silu.call(width, rows=rows, multiplier_offset=to_y, **_io(gate, self._attended)),
            *(
                norm.call(group_size, rows=rows, **_io(group, group))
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
        parts = (queries, spec.num_heads, layer.query_norm), (keys, spec.num_kv_heads, layer.key_norm)
        preparing = [
            norm.call(spec.head_size, rows=self._num_tokens, num_pieces=count, **_io(heads, heads))
            for heads, count, norm in parts
            if norm is not None
        ]
        rotations = self._rotations
        if rotations is not None and rotations.shape[1] < spec.head_size:
            shared = {"rows": self._num_tokens, "positions": self._positions, "stride": stride}
            shared |= {"head_size": spec.head_size, "rotations": rotations, "num_rotated": rotations.shape[1]}
            for heads, count, _ in parts:
                preparing.append(Call(ROTATE, self._pool.num_threads, 0, heads=heads, num_heads=count, **shared))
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


def _io(source: np.ndarray, out: np.ndarray) -> dict[str, Any]:
    return {"source": source, "source_stride": source.strides[0], "out": out, "out_stride": out.strides[0]}
