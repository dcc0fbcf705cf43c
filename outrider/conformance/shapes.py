"""Llamas of real shapes with random weights, which time as trained ones do."""

import json
import random
import shutil
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM

from outrider.conformance import tiny
from outrider.errors import ConfigError

_KEYS = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
SHAPES = {  # the values of those keys, and the vocabulary's size
    "tiny": ((64, 128, 2, 2, 1), tiny.VOCAB_SIZE),
    "135m": ((576, 1536, 30, 9, 3), 49152),
    "1b": ((2048, 8192, 16, 32, 8), 128256),
    "8b": ((4096, 14336, 32, 32, 8), 128256),
}
_WEIGHT_SPREAD = 0.02
_NUM_OFFSETS = 1 << 16


def save_llama(folder: Path, shape: str) -> int:
    """Writes a tensor at a time, in bfloat16. Returns the bytes that a pass reads: all but the embedding table."""
    sizes, vocab_size = SHAPES[shape]
    special = {"eos_token_id": tiny.EOS, "bos_token_id": tiny.IM_START}
    config = AutoConfig.for_model(
        "llama", **dict(zip(_KEYS, sizes, strict=True)), **special, vocab_size=vocab_size, dtype="bfloat16"
    )
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    weights = model.state_dict()
    num_bytes = sum(weight.nbytes for weight in weights.values())
    if num_bytes > (free := shutil.disk_usage(folder).free):
        raise ConfigError(
            f"the {shape} model takes {num_bytes / 1e9:.1f} GB, and {folder} has {free / 1e9:.1f} GB free"
        )
    # Drawing billions of numbers would take minutes, so each matrix is another stretch of one pool.
    pool = torch.empty(max(weight.numel() for weight in weights.values()) + _NUM_OFFSETS, dtype=torch.bfloat16)
    pool.normal_(std=_WEIGHT_SPREAD, generator=torch.Generator().manual_seed(0))
    offsets, files = random.Random(0), {name: f"{name}.safetensors" for name in weights}
    for name, weight in weights.items():
        values = pool[offsets.randrange(_NUM_OFFSETS) :][: weight.numel()].view(weight.shape)
        values = values if weight.ndim > 1 else torch.ones_like(values)
        save_file({name: values}, folder / files[name], {"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    config.architectures = [type(model).__name__]
    config.save_pretrained(folder)
    tiny.make_tokenizer().save_pretrained(folder)
    return num_bytes - model.get_input_embeddings().weight.nbytes
