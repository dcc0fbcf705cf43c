"""Captures a forward pass as a CUDA graph for each batch size, so that running it is one call."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

# Beyond these, the host launches kernels faster than the card runs them.
_SIZES = (1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256, 384, 512)


class CudaGraphs:
    """They share their working memory, so a result is valid only until the next replay."""

    def __init__(self, run: Callable[[int], Tensor], max_num_tokens: int) -> None:
        """`run` is called for real too, so the batch that it sees must be empty."""
        self._graphs: dict[int, tuple[torch.cuda.CUDAGraph, Tensor]] = {}
        self._sizes: Sequence[int] = sorted({min(size, max_num_tokens) for size in _SIZES})
        pool = torch.cuda.graph_pool_handle()
        for size in reversed(self._sizes):  # the smaller ones fit into what the larger ones free
            run(size)  # nothing may be compiled or loaded while a graph is captured
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, pool=pool, capture_error_mode="thread_local"):
                self._graphs[size] = graph, run(size)

    def replay(self, num_tokens: int) -> Tensor | None:
        """The result has the rows of the next size up. None if there is no such size."""
        for size in self._sizes:
            if size >= num_tokens:
                graph, result = self._graphs[size]
                graph.replay()
                return result
        return None
