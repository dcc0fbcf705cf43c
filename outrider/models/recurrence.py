"""The kinds of recurrence. Each maps a token's inputs, and a state of `depth` values a channel, to its channels."""

from dataclasses import dataclass
from typing import Literal, Protocol

from torch import Tensor

from outrider.models.batch import FlatBatch

# Kind         Inputs                                                   Parameters of a channel
# conv         x                                                        bias, weights from the oldest input on
# conv_silu    the same
# selective    x, step [channels], B [depth], C [depth]                 D, A [depth]        (Mamba)
# scalar_decay x, B [groups, depth], C [groups, depth], step [heads]    D, A, step bias     (Mamba2)
# delta        v, k [groups, depth], q [groups, depth], step [heads],   A, step bias        (gated delta rule)
#              beta's logit [heads]
# Steps come before their softplus.
Kind = Literal["conv", "conv_silu", "selective", "scalar_decay", "delta"]


@dataclass(frozen=True, eq=False)
class Recurrence:
    kind: Kind
    parameters: Tensor  # float32 [channels, parameters of a channel]
    depth: int
    input_width: int
    num_heads: int = 1
    num_groups: int = 1
    step_limits: tuple[float, float] = (0.0, float("inf"))

    @property
    def num_channels(self) -> int:
        return len(self.parameters)


class StateCache(Protocol):
    """Numbered slots. Each holds the states of all recurrences at one position, and the inputs of unverified tokens.

    A forward pass follows each sequence's `StateUpdate`. It scans in order of position, so a state has the same bits
    however it was reached.
    """

    def begin(self, batch: FlatBatch) -> None:
        """Called before a pass, with the batch that `scan` will see."""

    def scan(self, index: int, inputs: Tensor) -> Tensor:
        """[tokens, input width], with any strides -> [tokens, channels]."""
