"""Every call into QEfficient and Qualcomm's runtime: export, compile, the cache of programs, and a loaded program."""

import functools
import hashlib
import importlib
import logging
import os
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import torch

from outrider.devices.buckets import Shape
from outrider.devices.qaic.claims import locked
from outrider.errors import ConfigError
from outrider.models.checkpoint import ModelSpec
from outrider.models.loading import load_model
from outrider.models.reference import take_reference
from outrider.models.refusals import refusing

logger = logging.getLogger(__name__)


def visible_devices() -> list[int]:
    """QEfficient does not read `QAIC_VISIBLE_DEVICES` itself."""
    try:
        importlib.import_module("QEfficient.generation.cloud_infer")  # it puts the SDK's folder on the path
        import qaicrt  # type: ignore[import-not-found]
    except ImportError as error:
        raise ConfigError(f"the device qaic needs QEfficient and Qualcomm's Cloud AI SDK: {error}") from None
    if (listed := os.environ.get("QAIC_VISIBLE_DEVICES")) is None:
        status, device_ids = qaicrt.Util().getDeviceIds()
        return sorted(device_ids) if status == qaicrt.QStatus.QS_SUCCESS else []
    try:
        return sorted({int(word) for word in listed.split(",") if word.strip()})
    except ValueError:
        raise ConfigError(f"QAIC_VISIBLE_DEVICES must list device numbers, and is {listed!r}") from None


def digest_of(*parts: object) -> str:
    return hashlib.sha256(msgspec.json.encode(parts, order="sorted")).hexdigest()[:16]


def find_or_build(
    spec: ModelSpec, config: Any, arguments: dict[str, Any], text: list[int], context: int
) -> tuple[str, np.ndarray]:
    """The path of the program that `compile(**arguments)` gives, and the reference logits for the text.

    Once both are cached, no weights need to be read.

    QEfficient's own cache knows a model by its config and name, so it would miss that a folder has new weights.
    """
    import QEfficient
    from QEfficient.utils.cache import QEFF_HOME

    is_target = not spec.is_drafter
    identity = digest_of(spec.checkpoint, spec.hf_overrides, is_target, QEfficient.__version__)
    folder = Path(QEFF_HOME) / "outrider" / identity
    path_file = folder / f"program-{digest_of(arguments)}"
    expected = folder / f"logits-{digest_of(text, context)}.npy"

    @functools.cache
    def load() -> Any:
        return load_model(msgspec.structs.replace(spec, dtype="float32"), config).float()

    with locked(folder / "building"):  # replicas that start together compile once
        if not expected.is_file():
            np.save(partial := folder / "logits.npy", _reference_logits(spec, load(), text, context))
            partial.replace(expected)
        if not (path_file.is_file() and (Path(path_file.read_text()) / "programqpc.bin").is_file()):
            logger.warning("compiling %s for the AI100, which is done once and can take long", spec.checkpoint.source)
            hf_model = load()
            hf_model.config.dtype = torch.float32  # the export is traced in float32, and the compiler narrows it
            qaic_config = {"speculative_model_type": "target"} if is_target else None
            model = QEfficient.QEFFAutoModelForCausalLM(hf_model, continuous_batching=True, qaic_config=qaic_config)
            onnx_path = model.export(export_dir=str(folder / "export"))
            path_file.write_text(str(model.compile(onnx_path=str(onnx_path), compile_dir=str(folder), **arguments)))
        return path_file.read_text(), np.load(expected)


def _reference_logits(spec: ModelSpec, hf_model: Any, text: list[int], context: int) -> np.ndarray:
    if spec.is_drafter:  # it may be of any family that QEfficient exports
        return hf_model(torch.tensor([text]), use_cache=False).logits[0].numpy()
    with refusing(spec, hf_model.config):
        reference = take_reference(hf_model, [text], context)
        if any(reference.windows):
            raise ConfigError("a cache with a sliding window wraps around and cannot be rolled back")
    return reference.logits


class Program:
    """A compiled program on its devices. Its cache stays there from run to run."""

    def __init__(self, path: str, device_ids: list[int]) -> None:
        from QEfficient.generation.cloud_infer import QAICInferenceSession

        self._session = session = QAICInferenceSession(path, device_ids=device_ids)
        session.skip_buffers([name for name in session.input_names if name.startswith("past_")])
        session.skip_buffers([name for name in session.output_names if name.endswith("_RetainedState")])
        self._is_target = "num_logits_to_keep" in session.input_names
        self._vocab_size = session.bindings[session.binding_index_map["logits"]].dims[-1]
        self._bound: Shape | None = None

    def run(self, shape: Shape, tokens: np.ndarray, positions: np.ndarray, slots: np.ndarray) -> np.ndarray:
        """Read-only logits [batch, tokens or 1, vocabulary]. A position of -1 marks padding."""
        num_kept = 1 if shape.last_only else shape.tokens
        if shape != self._bound:  # the runtime takes the output's shape from the buffer that was bound last
            self._session.set_buffers({"logits": np.zeros((shape.batch, num_kept, self._vocab_size), np.float32)})
            self._bound = shape
        inputs = {"input_ids": tokens, "position_ids": positions, "batch_index": slots}
        if self._is_target:
            inputs["num_logits_to_keep"] = np.zeros((num_kept, 1), np.int64)  # only its length counts
        return self._session.run(inputs)["logits"]

    def close(self) -> None:
        self._session.deactivate()
        del self._session  # which unloads the program, and so frees the card's memory
