"""Packs a weight matrix into the panels that the tile reads."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from outrider.devices.cpu.kernels import formats, palette
from outrider.devices.cpu.kernels.formats import round_up
from outrider.devices.cpu.kernels.isa import HAS_INT16_DOT, PANEL
from outrider.devices.cpu.kernels.tile import weight_block_bytes
from outrider.devices.cpu.memory import Arena

_CHUNK_VALUES = 1 << 19  # packed at a time, so that temporaries stay in cache
_CACHE_WAY_BYTES = 4096  # planes a multiple of this apart would compete for the same cache sets
_INVERSE_HADAMARD = torch.tensor([[(-1) ** (i & j).bit_count() / 64 for i in range(64)] for j in range(64)]).double()


def pack_panels(weight: Tensor, format_: int, arena: Arena) -> tuple[np.ndarray, np.ndarray | None]:
    """[outputs, inputs] -> bytes [planes, panels, blocks, block], zero-padded, and any scales of whole outputs."""
    block_values = formats.BLOCK_VALUES[format_]
    width, depth = round_up(weight.shape[0], PANEL), round_up(weight.shape[1], block_values)
    num_planes = formats.NUM_PLANES[format_]
    panels = _new_planes(arena, num_planes, (width // PANEL, depth // block_values, weight_block_bytes(format_)))
    output_scales = []
    chunk = max(1, _CHUNK_VALUES // (depth * PANEL))
    for first in range(0, width // PANEL, chunk):
        out = torch.from_numpy(panels[:, first : first + chunk]).permute(1, 2, 0, 3)
        part = weight[first * PANEL : (first + chunk) * PANEL]
        if part.shape != (len(out) * PANEL, depth):
            part = pad(part, (0, depth - part.shape[1], 0, len(out) * PANEL - part.shape[0]))
        if format_ == formats.INT16_DOT:
            part, scales = _to_fixed_point(part)
            output_scales.append(scales)
        blocks = part.contiguous().view(len(out), PANEL, -1, block_values)
        if format_ in formats.INT8_FORMATS:
            blocks, scales = _quantize(blocks, formats.RUN_STEPS[format_])
            out, ends = out.tensor_split([-4 * PANEL // num_planes], dim=3)
            ends.view(torch.float32).copy_(scales.transpose(1, 2).unflatten(2, (num_planes, -1)))
        step = torch.int16 if format_ in (formats.FLOAT16, formats.BFLOAT16) else torch.int32
        in_order = blocks.view(step).unflatten(3, (-1, num_planes)).permute(0, 2, 4, 3, 1)
        if format_ == formats.PALETTE_DOT:
            _compress(in_order.contiguous().numpy(), out.numpy(), arena)
        else:
            out.view(step).unflatten(3, (-1, PANEL)).copy_(in_order)
    return panels, torch.cat(output_scales).numpy() if output_scales else None


def _new_planes(arena: Arena, count: int, shape: tuple[int, ...]) -> np.ndarray:
    plane_bytes = math.prod(shape)
    gap = plane_bytes if count == 1 else round_up(plane_bytes, _CACHE_WAY_BYTES) + _CACHE_WAY_BYTES // count
    return arena.zeros((count, gap), np.uint8)[:, :plane_bytes].reshape(count, *shape)


def _to_fixed_point(weight: Tensor) -> tuple[Tensor, Tensor]:
    """A power of two scales each output, so its larger bfloat16 weights stay exact."""
    weight = weight.float()
    lengths = weight.unflatten(1, (-1, formats.BLOCK_VALUES[formats.INT16_DOT])).double().norm(dim=2).amax(1).float()
    peaks = weight.abs().amax(1).maximum(lengths * (2**15 / formats.MAX_WEIGHTS_LENGTH)).clamp_(min=1e-15)
    scales = torch.ldexp(torch.ones_like(peaks), peaks.frexp().exponent - 15)
    return weight.div_(scales[:, None]).round_().to(torch.int16), scales.where(peaks.isfinite(), torch.nan)


class FixedPointRows:
    """Reads rows of a matrix back from its 16-bit integer panels, as float32."""

    def __init__(self, panels: np.ndarray, scales: np.ndarray, depth: int) -> None:
        self._levels = panels.view(np.int16).reshape(*panels.shape[:2], -1, PANEL, 2).transpose(1, 3, 2, 0, 4)
        self._scales = scales
        self._depth = depth

    def __getitem__(self, indices: Tensor) -> Tensor:
        rows = indices.numpy()
        levels = self._levels[rows // PANEL, rows % PANEL].reshape(*rows.shape, -1)
        return torch.from_numpy(levels[..., : self._depth] * self._scales[rows][..., None])


def _compress(blocks: np.ndarray, out: np.ndarray, arena: Arena) -> None:
    blocks, out = blocks.view(np.uint16).reshape(-1, palette.BLOCK_VALUES), out.reshape(-1, palette.BLOCK_BYTES)
    palette.compress(blocks, out)
    for index in np.flatnonzero(out[:, palette.PALETTE_BYTES - 1] == palette.ELSEWHERE):
        whole = arena.zeros((palette.BLOCK_VALUES,), np.uint16)
        whole[:] = blocks[index]
        out[index, :8].view(np.int64)[0] = whole.ctypes.data


def _quantize(blocks: Tensor, run_steps: int) -> tuple[Tensor, Tensor]:
    # In float64, where these sums of 16-bit weights are all but exact, and so the same on any machine.
    blocks = blocks.double() @ _INVERSE_HADAMARD
    scales = blocks.abs().amax(-1, keepdim=True).clamp_(min=1e-15) / 127
    if HAS_INT16_DOT:
        lengths = blocks.square().unflatten(-1, (-1, run_steps, 2, 2)).sum((-3, -1)).flatten(-2).sqrt_()
        scales = scales.maximum(lengths.amax(-1, keepdim=True) / formats.MAX_RUN_LENGTH)
    levels = (blocks / scales.float()).round_()
    fitted = (levels * blocks).sum(-1) / levels.square().sum(-1).clamp_(min=1)  # rounding may go all one way
    return levels.add_(128).to(torch.uint8), fitted.float()
