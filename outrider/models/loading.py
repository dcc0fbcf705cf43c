"""Reads a checkpoint's config, tokenizer and weights through transformers."""

import contextlib
import functools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import try_to_load_from_cache
from safetensors import safe_open
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from outrider.errors import ConfigError
from outrider.model_info import ModelInfo
from outrider.models.checkpoint import Checkpoint, ModelSpec
from outrider.models.traits import ModelTraits

_SAMPLING_DEFAULTS = {name: name for name in ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")}
_SAMPLING_DEFAULTS["max_new_tokens"] = "max_tokens"


@contextlib.contextmanager
def _reading(checkpoint: Checkpoint) -> Iterator[None]:
    """The libraries' errors seldom say which file they are about."""
    try:
        yield
    except Exception as error:
        raise ConfigError(f"cannot load {checkpoint.source}: {_find_bad_file(checkpoint) or error}") from error


def _find_bad_file(checkpoint: Checkpoint) -> str | None:
    folder = Path(checkpoint.source)
    if checkpoint.commit:
        cached = try_to_load_from_cache(checkpoint.source, "config.json", revision=checkpoint.commit)
        if not isinstance(cached, str):
            return None
        folder = Path(cached).parent
    for path in sorted(folder.glob("*")):
        try:
            if path.suffix == ".json":
                json.loads(path.read_bytes())
            elif path.suffix == ".jinja":
                path.read_text("utf-8")
            elif path.suffix == ".safetensors":
                with path.open("rb"), safe_open(path, "pt"):  # safetensors alone takes a forbidden file for missing
                    pass
            elif path.match("pytorch_model*.bin"):
                torch.load(path, "meta", weights_only=True)
        except OSError as error:
            return f"{path} is unreadable: {error.strerror or error}"
        except Exception as error:
            return f"{path} is damaged: {error}"
    return None


def _from_pretrained(loader: Any, spec: ModelSpec, **options: Any) -> Any:
    with _reading(spec.checkpoint):
        return loader.from_pretrained(spec.checkpoint.source, revision=spec.checkpoint.commit, **options)


def read_config(spec: ModelSpec) -> Any:
    config = _from_pretrained(AutoConfig, spec, trust_remote_code=False)
    if find_file(spec.checkpoint, "adapter_config.json"):  # transformers applies it only if peft is installed
        raise ConfigError(
            f"{spec.checkpoint.source} has an adapter (adapter_config.json), which Outrider cannot apply: "
            "save the model with the adapter merged in, by peft's merge_and_unload()"
        )
    if spec.hf_overrides:
        config = _overridden(config, spec.hf_overrides)
    parts = (config, config.get_text_config())
    if quantization := next(filter(None, (getattr(part, "quantization_config", None) for part in parts)), None):
        method = quantization.get("quant_method", "an unnamed method")
        raise ConfigError(
            f"{spec.checkpoint.source} is quantized with {method}, which Outrider cannot read: "
            "use its 16-bit checkpoint, with quantization='int8' if need be"
        )
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or config.is_encoder_decoder:
        raise ConfigError(f"{spec.checkpoint.source} is a {config.model_type} model, not a causal language model")
    return config


def _overridden(config: Any, overrides: dict[str, Any]) -> Any:
    """Builds the config anew, so that its class converts and checks the values as it does those of a file."""
    values, overrides = config.to_dict(), dict(overrides)
    # Older files, and most recipes, name the rotary parameters in these two keys.
    rope = overrides.pop("rope_scaling", None) or {}
    rope = {"rope_type" if key == "type" else key: value for key, value in rope.items()}
    if "rope_theta" in overrides:
        rope["rope_theta"] = overrides.pop("rope_theta")
    if rope:
        overrides["rope_parameters"] = overrides.get("rope_parameters", {}) | rope
    for key, value in overrides.items():
        if key not in values:
            raise ConfigError(f"hf_overrides has {key!r}, which is not in the model's config")
        is_nested = isinstance(value, dict) and isinstance(values[key], dict)
        values[key] = values[key] | value if is_nested else value
    try:
        return type(config).from_dict(values)
    except Exception as error:
        raise ConfigError(f"hf_overrides do not fit the model's config: {error}") from error


def read_model_info(spec: ModelSpec, config: Any) -> ModelInfo:
    tokenizer = _from_pretrained(AutoTokenizer, spec, trust_remote_code=False)
    if not hasattr(tokenizer, "backend_tokenizer") or len(tokenizer) <= len(tokenizer.all_special_ids):
        raise ConfigError(f"{spec.checkpoint.source} has no tokenizer that the tokenizers library can read")
    tokenizer.backend_tokenizer.no_truncation()
    tokenizer.backend_tokenizer.no_padding()
    generation = _read_generation_config(spec, config)
    templates = spec.chat_template or tokenizer.chat_template or {}
    vocab_size = config.get_text_config().vocab_size
    configured_eos = generation.get("eos_token_id", [])
    eos_ids = {tokenizer.eos_token_id, *(configured_eos if isinstance(configured_eos, list) else [configured_eos])}
    return ModelInfo(
        tokenizer_json=tokenizer.backend_tokenizer.to_str(),
        special_tokens={name: text for name, text in tokenizer.special_tokens_map.items() if isinstance(text, str)},
        chat_templates={"default": templates} if isinstance(templates, str) else templates,
        vocab_size=vocab_size,
        max_model_len=context_length(spec, config),
        eos_token_ids=tuple(sorted(id_ for id_ in eos_ids if id_ is not None and 0 <= id_ < vocab_size)),
        default_sampling={ours: generation[name] for name, ours in _SAMPLING_DEFAULTS.items() if name in generation},
    )


def find_file(checkpoint: Checkpoint, name: str) -> str | None:
    source, commit = checkpoint.source, checkpoint.commit
    return transformers.utils.cached_file(source, name, revision=commit, _raise_exceptions_for_missing_entries=False)


def _read_generation_config(spec: ModelSpec, config: Any) -> dict[str, Any]:
    if find_file(spec.checkpoint, transformers.utils.GENERATION_CONFIG_NAME):
        return _from_pretrained(GenerationConfig, spec).to_diff_dict()
    return GenerationConfig.from_model_config(config).to_diff_dict()


def context_length(spec: ModelSpec, config: Any) -> int:
    traits = ModelTraits(config)
    if spec.max_model_len is None:
        return traits.default_context
    name, longest = spec.checkpoint.source, traits.longest_context
    if spec.max_model_len > longest:
        raise ConfigError(f"max_model_len is {spec.max_model_len}, but {name} has {longest} positions")
    return spec.max_model_len


def count_weight_bytes(spec: ModelSpec, config: Any, widens: bool) -> int:
    """What the weights will take, known before any is downloaded."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, trust_remote_code=False)
    stays_float32 = config.dtype == torch.float32 and spec.dtype in ("auto", "float32")
    width = 1 if spec.quantization else 4 if stays_float32 or (widens and spec.dtype == "float32") else 2
    return width * sum(weight.numel() for _, weight in model.named_parameters(remove_duplicate=False))


def check_weights_fit(spec: ModelSpec, config: Any, free_bytes: int, widens: bool = False) -> None:
    """`widens` is for a device on which dtype="float32" widens the weights too."""
    name, needed = spec.checkpoint.source, count_weight_bytes(spec, config, widens)
    if needed > free_bytes:
        raise ConfigError(f"too little memory: {name} needs {gb(needed)} for its weights, and {gb(free_bytes)} is free")


def gb(num_bytes: int) -> str:
    return f"{num_bytes / 1e9:.3g} GB"


def _stores_float32(spec: ModelSpec) -> bool:
    """Transformers would round such weights to the dtype that the config states."""
    find = functools.partial(find_file, spec.checkpoint)
    index = find("model.safetensors.index.json")
    names = set(json.loads(Path(index).read_bytes())["weight_map"].values()) if index else {"model.safetensors"}
    for path in filter(None, map(find, names)):
        with safe_open(path, "pt") as file:
            if any(file.get_slice(name).get_dtype() == "F32" for name in file.keys()):  # noqa: SIM118
                return True
    return False


def load_model(spec: ModelSpec, config: Any) -> Any:
    """Weights keep the checkpoint's precision, unless a 16-bit dtype is named."""
    transformers.utils.logging.disable_progress_bar()
    with _reading(spec.checkpoint):
        dtype = "auto" if spec.dtype == "float32" and not _stores_float32(spec) else spec.dtype
    model, report = _from_pretrained(
        AutoModelForCausalLM,
        spec,
        config=config,
        dtype=dtype,
        attn_implementation="eager",
        experts_implementation="eager",
        trust_remote_code=False,
        output_loading_info=True,
    )
    if missing := sorted(report["missing_keys"]):
        raise ConfigError(f"{spec.checkpoint.source} lacks {len(missing)} of its weights, such as {missing[0]}")
    for module in model.modules():
        if hasattr(module, "scalar_embed_scale"):  # it was rounded to the checkpoint's precision
            module.embed_scale = torch.tensor(module.scalar_embed_scale)
    return model.eval().requires_grad_(False)
