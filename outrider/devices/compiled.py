"""What the families share whose passes a vendor's compiler builds, each for a fixed shape."""

from typing import Any

from outrider.models import layer_types
from outrider.models.base import Runner
from outrider.models.batch import SequenceInput
from outrider.models.checkpoint import ModelSpec
from outrider.pass_costs import measure_passes


def find_misfit(spec: ModelSpec, config: Any) -> str | None:
    """What no such family can run. A drafter is only allowed to be quantized, and need not be."""
    text = config.get_text_config()
    if layer_types.is_recurrent(text):
        return "it has recurrent layers"
    if others := layer_types.named_in(text) - layer_types.ATTENTION:
        return f"it has {' and '.join(sorted(others))} layers"
    if spec.quantization and not spec.is_drafter:
        return f"the device has no {spec.quantization} quantization"
    return None


class CompiledRunner(Runner):
    draft_width: int  # of a request whose draft is of a usual size

    def measure_passes(self) -> dict[int, float]:
        """Spreads the rows over requests, as steps do: one long span would take the shapes that are for prompts."""
        width = min(self.draft_width, self.capabilities.block_size, self.model_info.max_model_len)

        def run(num_rows: int) -> None:
            sizes = [min(width, num_rows - first) for first in range(0, num_rows, width)]
            self.forward([SequenceInput([0] * size, 0, [block], range(size)) for block, size in enumerate(sizes)])

        return measure_passes(run, min(self.max_num_tokens, width * self.num_blocks))
