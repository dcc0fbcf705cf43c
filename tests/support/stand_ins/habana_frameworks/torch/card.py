"""Tensors on the card. Every operation on one is checked, and each new combination of shapes is counted."""

import os
from collections import Counter

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

built = Counter()  # what a real card would have had to compile
copies_to_host = Counter()
recording = None  # the operations of an HPU graph, while one is captured
module = None  # the one that this process has taken
_recipes = set()
_DEPENDS_ON_DATA = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}  # tensor indexing has the first


def forget():
    global module
    module = None
    _recipes.clear()
    built.clear()


def acquire():
    """The first use takes the named module, or else any. Here that is the last, which is no first rank's."""
    global module
    module = module or os.environ.get("HLS_MODULE_ID") or os.environ.get("HABANA_VISIBLE_MODULES", "0").split(",")[-1]
    return module


def upload(tensor):
    acquire()
    _check_width("a copy to the card", [tensor])
    return CardTensor(tensor.detach().clone())


def _check_width(action, tensors):
    """The real card silently narrows them."""
    if wide := [tensor.dtype for tensor in tensors if tensor.dtype in (torch.int64, torch.float64)]:
        raise RuntimeError(f"{action} has {wide[0]}, which the card would compute in 32 bits")


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


class CardTensor(torch.Tensor):
    """Like a real one, it has no `numpy()` and does not mix with the host's tensors."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset()}
        return torch.Tensor._make_wrapper_subclass(cls, values.shape, dtype=values.dtype, **layout)

    def __init__(self, values):
        self.held = values

    def __repr__(self):
        return f"CardTensor({self.held!r})"

    def __tensor_flatten__(self):
        return ["held"], None

    @staticmethod
    def __tensor_unflatten__(inner, *_):
        return CardTensor(inner["held"])

    def to(self, device=None, dtype=None, non_blocking=False):
        """It stays on the card: only `cpu()` leaves it."""
        dtype = device if isinstance(device, torch.dtype) else dtype
        return self.type(dtype) if dtype else self

    def cpu(self):
        if recording is not None:
            raise RuntimeError("an HPU graph cannot copy to the host")
        copies_to_host["all"] += 1
        return self.held.clone()

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if any(tensor.ndim and not isinstance(tensor, cls) for tensor in _tensors((args, kwargs))):
            raise RuntimeError(f"{func} mixes tensors of the host and the card")
        if _DEPENDS_ON_DATA.intersection(func.tags):
            raise RuntimeError(f"{func} has a result or a shape that depends on data")
        call = tree_map_only(cls, lambda tensor: tensor.held, (args, kwargs))
        result = func(*call[0], **call[1])
        tensors = _tensors((call, result))
        _check_width(func, [tensor for tensor in tensors if tensor.ndim])
        if not isinstance(tensors[0], FakeTensor):
            recipe = (func, *((tensor.shape, tensor.dtype) for tensor in tensors))
            built["recipes"] += recipe not in _recipes
            _recipes.add(recipe)
            if recording is not None:
                recording.append((func, call, result))
        return return_and_correct_aliasing(func, args, kwargs, tree_map_only(torch.Tensor, cls, result))


def replay(operations):
    """Runs recorded operations, without the Python that made them. Returns the new results by the old ones' ids."""
    fresh = {}
    for func, call, result in operations:
        args, kwargs = tree_map_only(torch.Tensor, lambda tensor: fresh.get(id(tensor), tensor), call)
        fresh.update(zip(map(id, _tensors(result)), _tensors(func(*args, **kwargs)), strict=True))
    return fresh
