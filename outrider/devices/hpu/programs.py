"""The shapes of one model's programs on a Gaudi card. All are built at the start, so no request waits for one."""

import bisect
import logging
from collections.abc import Callable

import numpy as np
from torch import Tensor, nn

from outrider.devices.buckets import Buckets, Shape, ladder
from outrider.devices.hpu.bridge import Bridge
from outrider.devices.hpu.options import HpuOptions
from outrider.models.checkpoint import ModelSpec
from outrider.protocol.messages import Capabilities

logger = logging.getLogger(__name__)


class Programs:
    """A program with attention takes the shapes in `buckets`. Others take row counts that grow by `row_factor`."""

    def __init__(self, spec: ModelSpec, bridge: Bridge, max_slots: int, row_factor: int) -> None:
        self._options, self._bridge = HpuOptions.of(spec), bridge
        self.buckets = Buckets(self._options.shapes(spec.max_num_seqs, spec.max_num_batched_tokens, max_slots))
        self._row_counts = ladder(1, spec.max_num_batched_tokens, row_factor)

    def capabilities(self, precision: str) -> Capabilities:
        numeric_class = f"hpu/{self._bridge.card_name}/{'lazy' if self._bridge.is_lazy else 'eager'}/{precision}"
        return Capabilities(numeric_class, self._options.block_size, trees=True, is_invariant=False)

    def run(self, program: nn.Module, *arrays: np.ndarray) -> Tensor:
        return program(*map(self._bridge.upload, arrays))

    def run_rows(self, program: nn.Module, *arrays: np.ndarray) -> Tensor:
        """Pads the arrays' rows with zeros, and brings the real rows of the result to the host."""
        count = len(arrays[0])
        padding = (0, self._row_counts[bisect.bisect_left(self._row_counts, count)] - count)
        padded = (np.pad(each, [padding] + [(0, 0)] * (each.ndim - 1)) for each in arrays)
        return self.run(program, *padded).cpu()[:count]

    def warm_up(self, run_shape: Callable[[Shape], object] | None, run_rows: Callable[[int], object]) -> None:
        shapes = self.buckets.shapes
        with self._bridge.warming_up():
            if run_shape:
                logger.info("warming up %d shapes", len(shapes))
                for shape in reversed(shapes):  # the largest first, so that too little memory shows soon
                    run_shape(shape)
            for count in self._row_counts:
                run_rows(count)
