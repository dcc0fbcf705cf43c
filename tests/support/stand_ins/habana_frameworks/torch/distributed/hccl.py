"""HCCL as Gloo on loopback. It fails where a real group would fail, hang or replay stale values."""

import os

from torch import distributed

from habana_frameworks.torch import card


def initialize_distributed_hpu(world_size, rank, local_rank):
    """As the real one does, it leaves alone a module that is already named."""
    os.environ.setdefault("HLS_MODULE_ID", os.environ["HABANA_VISIBLE_MODULES"].split(",")[local_rank])
    return world_size, rank, local_rank


class ProcessGroupHCCL:
    def __init__(self, store, rank, size, group_name):
        if not isinstance(group_name, str):
            raise TypeError("a group's name is a string")
        store.set(f"module of {rank}", card.acquire())
        if len({store.get(f"module of {each}") for each in range(size)}) < size:
            raise RuntimeError("two ranks have taken the same module")
        options = distributed.ProcessGroupGloo._Options()
        options._devices = [distributed.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
        self._gloo = distributed.ProcessGroupGloo(store, rank, size, options)

    def allgather(self, outputs, inputs):
        (parts,), (own,) = outputs, inputs
        if not all(isinstance(tensor, card.CardTensor) for tensor in (*parts, own)):
            raise RuntimeError("HCCL takes only tensors on the card")
        arguments = [part.held for part in parts], own.held
        if card.recording is not None:
            if os.environ.get("PT_HPU_ENABLE_LAZY_COLLECTIVES", "").lower() not in ("true", "1"):
                raise RuntimeError("an HPU graph records only lazy collectives")
            card.recording.append((self._gather, (arguments, {}), None))
        return _Work(lambda: self._gather(*arguments))

    def _gather(self, parts, own):
        self._gloo.allgather([parts], [own]).wait()


class _Work:
    def __init__(self, wait):
        self.wait = wait
