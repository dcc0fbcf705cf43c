"""The AI100's `device_options`. Those that go to QEfficient's compiler have its names."""

from typing import Annotated, Self

from pydantic import Field, NonNegativeFloat, PositiveInt, model_validator

from outrider.devices.options import DeviceOptions
from outrider.devices.qaic import CORES_PER_DEVICE
from outrider.protocol.messages import MAX_UNVERIFIED


class QaicOptions(DeviceOptions):
    num_devices: PositiveInt = 1
    num_cores: int = Field(default=CORES_PER_DEVICE, ge=1, le=CORES_PER_DEVICE)  # of each device
    full_batch_size: PositiveInt = 8
    prefill_seq_len: int = Field(default=128, ge=2)
    draft_lengths: frozenset[Annotated[int, Field(ge=0, lt=MAX_UNVERIFIED)]] = Field(frozenset({0, 3, 7}), min_length=1)
    mxfp6_matmul: bool | None = None  # by default for a drafter only, since it cannot change a reply
    mxint8_kv_cache: bool = False
    claim_timeout: NonNegativeFloat = 30  # seconds; a replaced actor may take a moment to end

    @model_validator(mode="after")
    def _has_distinct_shapes(self) -> Self:
        if self.prefill_seq_len <= max(self.draft_lengths) + 1:
            raise ValueError("prefill_seq_len must be at least 2 more than the longest of draft_lengths")
        return self
