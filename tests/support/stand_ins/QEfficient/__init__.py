"""A strict stand-in for the part of QEfficient 1.22 that Outrider uses. Its "ONNX file" is a saved checkpoint."""

import hashlib
import json
from pathlib import Path

import torch

__version__ = "1.22.0"

compilations = []  # the settings of each run of the compiler
_TARGET_CLASSES = ("LlamaForCausalLM", "Qwen2ForCausalLM", "Qwen3ForCausalLM")


def _suffixed(folder, settings):
    return Path(f"{folder}-{hashlib.sha256(json.dumps(settings).encode()).hexdigest()[:16]}")


class QEFFAutoModelForCausalLM:
    def __init__(self, model, continuous_batching=False, qaic_config=None):
        name = type(model).__name__
        if not name.endswith(("ForCausalLM", "LMHeadModel")):
            raise TypeError(f"{name} is no causal language model")
        if qaic_config not in (None, {"speculative_model_type": "target"}):
            raise ValueError(f"unknown qaic_config {qaic_config}")
        self.model, self.continuous_batching, self.is_tlm = model, continuous_batching, bool(qaic_config)
        if self.is_tlm and name not in _TARGET_CLASSES:
            raise NotImplementedError(f"{name} cannot return several rows of logits")

    def export(self, export_dir):
        """Like the real one, it takes an earlier export with the same config for its own, whatever the weights."""
        config = self.model.config
        if {self.model.dtype, config.dtype} != {torch.float32} or config._attn_implementation != "eager":
            raise RuntimeError("the export traces eager attention with a float32 cache")
        folder = _suffixed(export_dir, [config.to_json_string(), self.is_tlm])
        if not (folder / "model.onnx").is_file():
            self.model.save_pretrained(folder)
            (folder / "model.onnx").touch()
        return folder / "model.onnx"

    def compile(
        self,
        onnx_path,
        compile_dir,
        *,
        prefill_seq_len=32,
        ctx_len=128,
        full_batch_size=None,
        num_devices=1,
        num_cores=16,
        mxfp6_matmul=False,
        mxint8_kv_cache=False,
        num_speculative_tokens=None,
        aic_enable_depth_first=False,
    ):
        if not Path(onnx_path).is_file():
            raise FileNotFoundError(onnx_path)
        if not self.continuous_batching:
            raise NotImplementedError("the stand-in has only continuous batching")
        if full_batch_size is None:
            raise TypeError("continuous batching needs full_batch_size")
        if self.is_tlm != (num_speculative_tokens is not None):
            raise TypeError("num_speculative_tokens is for a target, which needs it")
        lengths = num_speculative_tokens if isinstance(num_speculative_tokens, list) else [num_speculative_tokens or 0]
        if prefill_seq_len < max(lengths) + 1:
            raise ValueError("prefill_seq_len is below num_speculative_tokens + 1")
        if num_cores > 16 or prefill_seq_len > ctx_len:
            raise RuntimeError("the compilation failed")
        settings = {
            "checkpoint": str(Path(onnx_path).parent),
            "is_tlm": self.is_tlm,
            # Batch, rows, and rows of logits.
            "shapes": [[1, prefill_seq_len, 1], *([full_batch_size, k + 1, k + 1] for k in lengths)],
            "num_slots": full_batch_size,
            "ctx_len": ctx_len,
            "num_devices": num_devices,
            "num_cores": num_cores,
            "mxfp6_matmul": mxfp6_matmul,
            "mxint8_kv_cache": mxint8_kv_cache,
        }
        folder = _suffixed(Path(compile_dir) / "qpc", settings) / "qpc"
        if not (folder / "programqpc.bin").is_file():
            folder.mkdir(parents=True, exist_ok=True)
            (folder / "programqpc.bin").write_text(json.dumps(settings))
            compilations.append(settings)
        return folder
