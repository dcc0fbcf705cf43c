"""Linear layers, norms and activations as torch modules.

Their tensors are plain attributes, which a model's `float` and `to` leave alone.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from outrider.devices.cuda.kernels import matmul, rowwise

_ALIGNMENT = 16
_QUANTIZED_AT_ONCE = 1 << 24


def as_rows(x: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """[..., width] -> [rows, width], contiguous and aligned.

    Triton compiles another kernel for an unaligned address, which may sum in another order.
    """
    rows = x.reshape(-1, x.shape[-1]).to(dtype).contiguous()
    return rows.clone() if rows.data_ptr() % _ALIGNMENT else rows


def floats_on(device: torch.device, values: Tensor) -> Tensor:
    return values.detach().to(device, torch.float32, copy=True).contiguous()


class _Layer(nn.Module):
    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.weight = torch.empty(0, dtype=torch.float32, device=device)  # some HF models read its dtype and device


class Activation(_Layer):
    def __init__(self, device: torch.device, name: str) -> None:
        super().__init__(device)
        self.name = name

    def forward(self, x: Tensor) -> Tensor:
        return rowwise.activate(as_rows(x)[:, None], self.name, torch.float32).view(x.shape)


class Norm(_Layer):
    def __init__(self, device: torch.device, gain: Tensor, bias: Tensor | None, epsilon: float, centered: bool) -> None:
        super().__init__(device)
        self.gain = floats_on(device, gain)
        self.shift = None if bias is None else floats_on(device, bias)
        self.epsilon = epsilon
        self.centered = centered

    def of_sum(
        self, parts: Tensor, dtype: torch.dtype, residual: Tensor | None = None, scale: float = 1.0
    ) -> tuple[Tensor, Tensor]:
        return rowwise.normalize(parts, self.gain, self.shift, self.epsilon, self.centered, dtype, residual, scale)

    def forward(self, x: Tensor) -> Tensor:
        return self.of_sum(as_rows(x)[:, None], torch.float32)[0].view(x.shape)


class Linear(_Layer):
    def __init__(self, matrix: Tensor, scales: Tensor | None, shift: Tensor | None, input_dtype: torch.dtype) -> None:
        super().__init__(matrix.device)
        self.matrix = matrix
        self.scales = scales
        self.shift = shift
        self.input_dtype = input_dtype
        self.out_features, self.in_features = matrix.shape

    @classmethod
    def of(cls, device: torch.device, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, int8: bool) -> "Linear":
        """Inputs are rounded to `dtype`. Float32 inputs leave the weights in their own precision."""
        shift = None if bias is None else floats_on(device, bias)
        if int8:
            pieces = weight.detach().split(max(1, _QUANTIZED_AT_ONCE // weight.shape[1]))
            levels, scales = zip(*(_quantize(floats_on(device, piece), dtype) for piece in pieces), strict=True)
            return cls(torch.cat(levels), torch.cat(scales, dim=1).contiguous(), shift, dtype)
        stored = weight.dtype if dtype == torch.float32 else dtype
        return cls(weight.detach().to(device, stored, copy=True).contiguous(), None, shift, dtype)

    @classmethod
    def joined(cls, layers: Sequence["Linear"]) -> "Linear":
        """Layers with one input as one matmul. They then share its weights, so that none is held twice."""
        if len(layers) == 1:
            return layers[0]
        matrix = torch.cat([layer.matrix for layer in layers])
        for layer, share in zip(layers, matrix.split([layer.out_features for layer in layers]), strict=True):
            layer.matrix = share
        scales = [layer.scales for layer in layers if layer.scales is not None]
        shift = None
        if any(layer.shift is not None for layer in layers):
            shift = torch.cat([x.weight.new_zeros(x.out_features) if x.shift is None else x.shift for x in layers])
        return cls(matrix, torch.cat(scales, dim=1) if scales else None, shift, layers[0].input_dtype)

    def parts(self, x: Tensor) -> Tensor:
        """Float32 [rows, parts, outputs], whose sum over the parts is the result."""
        return matmul.matmul(as_rows(x, self.input_dtype), self.matrix, self.scales, self.shift)

    def forward(self, x: Tensor) -> Tensor:
        return rowwise.add_up(self.parts(x)).view(*x.shape[:-1], self.out_features)


def _quantize(weight: Tensor, input_dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    depth, step = weight.shape[1], matmul.inputs_per_step(input_dtype)
    groups = pad(weight, (0, -depth % step)).unflatten(1, (-1, step))
    scales = groups.abs().amax(2, keepdim=True).clamp_(min=1e-30) / 127
    return (groups / scales).round_().to(torch.int8).flatten(1)[:, :depth], scales[:, :, 0].T
