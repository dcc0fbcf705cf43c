import os

from habana_frameworks.torch import card
from habana_frameworks.torch.utils.internal import is_lazy

MEMORY_BYTES = 64 << 20


def device_count():
    return len(list(filter(None, os.environ.get("HABANA_VISIBLE_MODULES", "0").split(","))))


def is_available():
    return device_count() > 0


def is_initialized():
    return card.module is not None


def get_device_name():
    card.acquire()
    return "STAND-IN"


def synchronize():
    """Nothing is ever pending."""


def mem_get_info():
    card.acquire()
    return MEMORY_BYTES, MEMORY_BYTES


def wrap_in_hpu_graph(module):
    """A graph for each set of input shapes. A replay reads the first call's inputs and overwrites its output."""
    if not is_lazy():
        raise RuntimeError("eager mode has no HPU graphs")
    graphs, stock_forward = {}, module.forward

    def forward(*inputs):
        key = tuple(each.shape for each in inputs)
        if key not in graphs:
            card.recording = []
            try:
                graphs[key] = inputs, stock_forward(*inputs), card.recording
            finally:
                card.recording = None
            card.built["HPU graphs"] += 1
            return graphs[key][1]
        first_inputs, output, operations = graphs[key]
        for first, new in zip(first_inputs, inputs, strict=True):
            first.held.copy_(new.held)
        output.held.copy_(card.replay(operations)[id(output.held)])
        return output

    module.forward = forward
    return module
