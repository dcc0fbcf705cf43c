"""As the real one does, importing it gives torch the device `hpu` and the compiler backend `hpu_backend`."""

import torch

from habana_frameworks.torch import card
from habana_frameworks.torch.utils.internal import is_lazy


def to(tensor, *args, **kwargs):
    if args and isinstance(args[0], str | torch.device) and torch.device(args[0]).type == "hpu":
        return card.upload(tensor)
    return torch._C.TensorBase.to(tensor, *args, **kwargs)


torch.Tensor.to = to


@torch._dynamo.register_backend
def hpu_backend(graph, inputs):
    if is_lazy():
        raise RuntimeError("lazy mode has no torch.compile")
    if any(isinstance(each, torch.SymInt) for each in inputs):
        raise RuntimeError("the graph has a dynamic shape")
    card.built["compiled graphs"] += 1
    return graph.forward
