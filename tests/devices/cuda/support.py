"""Stand-ins for what Triton's interpreter cannot show."""

import contextlib
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from outrider.devices.cuda.kernels.common import IS_INTERPRETED

DEVICE = torch.device("cpu" if IS_INTERPRETED else "cuda")
META = torch.device("meta")
aten = torch.ops.aten
# The host would wait for these, which a graph cannot record.
_WAITING = {aten._local_scalar_dense.default, aten.nonzero.default, aten._unique2.default, aten.equal.default}


def tensors_in(*values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


class MetaCard(TorchDispatchMode):
    """Torch's meta device as a card: it holds no values, refuses host operands, and counts copies."""

    num_downloads = num_blocking_uploads = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func is aten._to_copy.default:
            target = kwargs.get("device") or args[0].device
            if args[0].is_meta and target != META:
                self.num_downloads += 1
                return torch.zeros(args[0].shape, dtype=args[0].dtype)
            self.num_blocking_uploads += target == META and not args[0].is_meta and not kwargs.get("non_blocking")
        elif func is aten.copy_.default and args[0].is_meta and not args[1].is_meta:
            self.num_blocking_uploads += not any(args[2:])
        else:
            devices = {tensor.device for tensor in tensors_in(args, kwargs) if tensor.ndim}
            assert len(devices) <= 1, f"{func} has operands on {devices}"
        return func(*args, **kwargs)


class RecordedGraph(TorchDispatchMode):
    """Like a CUDA graph, it replays kernels on the same tensors and with the same numbers, and runs no other Python."""

    def __init__(self):
        super().__init__()
        self.steps = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        assert func not in _WAITING, f"{func} makes the host wait"
        result = func(*args, **kwargs or {})

        def again():
            for recorded, new in zip(tensors_in(result), tensors_in(func(*args, **kwargs or {})), strict=True):
                recorded.copy_(new)

        is_view = func.is_view and tensors_in(result)[0].untyped_storage() is args[0].untyped_storage()
        if not is_view and "empty" not in str(func):
            self.steps.append(again)
        return result

    def replay(self):
        with _disable_current_modes():
            for step in self.steps:
                step()


@contextlib.contextmanager
def launches_go_to(receiver):
    """`receiver` gets the kernel, the grid, and the kernel's arguments and options."""

    def bind(kernel, grid):
        return lambda *arguments, **options: receiver(kernel, grid, arguments, options)

    with mock.patch("triton.runtime.jit.KernelInterface.__getitem__", bind):
        yield


@contextlib.contextmanager
def recording(graph, pool, capture_error_mode):
    """In place of `torch.cuda.graph`."""

    def note(kernel, grid, arguments, options):
        graph.steps.append(lambda: kernel[grid](*arguments, **options))

    with launches_go_to(note), graph:
        yield
