"""Gaudi's `device_options`, and the shapes that they stand for."""

import itertools

from pydantic import Field, PositiveInt

from outrider.devices.buckets import Shape, ladder
from outrider.devices.options import DeviceOptions

_MAX_PADDING = 2  # a shape may have this many times the tokens of a step


class HpuOptions(DeviceOptions):
    batch_buckets: tuple[PositiveInt, ...] = ()
    row_buckets: tuple[PositiveInt, ...] = ()
    context_buckets: tuple[PositiveInt, ...] | None = None
    block_size: int = Field(default=128, ge=8)
    max_slots_per_pass: PositiveInt = 1 << 18  # each layer gathers the keys and values of all of them

    def shapes(self, max_requests: int, max_num_tokens: int, max_slots: int) -> list[Shape]:
        """A batch of one and the longest context are always among them, so that every step can run."""
        batches = {1, *(self.batch_buckets or ladder(1, min(max_requests, max_num_tokens), 4))}
        counts = self.row_buckets or (1, 8, *ladder(32, max_num_tokens, 8))
        widths = {min(count, max_num_tokens, max_slots) for count in counts}
        lengths = ladder(512, max_slots, 2) if self.context_buckets is None else (*self.context_buckets, max_slots)
        contexts = {-(-min(length, max_slots) // self.block_size) * self.block_size for length in lengths}
        shapes = itertools.starmap(Shape, itertools.product(batches, widths, contexts))
        return [shape for shape in shapes if shape.tokens <= shape.context and self._is_modest(shape, max_num_tokens)]

    def _is_modest(self, shape: Shape, max_num_tokens: int) -> bool:
        has_few_tokens = shape.batch * shape.tokens <= _MAX_PADDING * max_num_tokens
        return shape.batch == 1 or (has_few_tokens and shape.batch * shape.context <= self.max_slots_per_pass)
