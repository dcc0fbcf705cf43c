"""Reads a checkpoint's config, tokenizer and weights through transformers."""

from typing import Any

import msgspec
import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from outrider.errors import ConfigError
from outrider.models.checkpoint import ModelSpec
from outrider.sched.model_card import ModelCard

_SAMPLING_DEFAULTS = {
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
    "max_new_tokens": "max_tokens",
}
_FALLBACK_CONTEXT = 2048
_RECURRENT_CONTEXT = 1 << 17  # a model without attention has no limit of its own


def _from_pretrained(loader: Any, spec: ModelSpec, **options: Any) -> Any:
    try:
        return loader.from_pretrained(spec.checkpoint.source, revision=spec.checkpoint.commit, **options)
    except Exception as error:
        raise ConfigError(f"cannot load {spec.checkpoint.source}: {error}") from error


def read_config(spec: ModelSpec) -> Any:
    config = _from_pretrained(AutoConfig, spec, trust_remote_code=False, **spec.hf_overrides)
    if quantization := getattr(config, "quantization_config", None):
        method = quantization.get("quant_method", "an unnamed method")
        raise ConfigError(
            f"{spec.checkpoint.source} is quantized with {method}, which Outrider cannot read: "
            "use its 16-bit checkpoint, with quantization='int8' if need be"
        )
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or config.is_encoder_decoder:
        raise ConfigError(f"{spec.checkpoint.source} is a {config.model_type} model, not a causal language model")
    return config


def read_card(spec: ModelSpec, config: Any) -> ModelCard:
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
    return ModelCard(
        tokenizer_json=tokenizer.backend_tokenizer.to_str(),
        special_tokens={name: text for name, text in tokenizer.special_tokens_map.items() if isinstance(text, str)},
        chat_templates={"default": templates} if isinstance(templates, str) else templates,
        vocab_size=vocab_size,
        max_model_len=_context_length(spec, config.get_text_config()),
        eos_token_ids=tuple(sorted(id_ for id_ in eos_ids if id_ is not None and 0 <= id_ < vocab_size)),
        default_sampling={ours: generation[name] for name, ours in _SAMPLING_DEFAULTS.items() if name in generation},
    )


def _read_generation_config(spec: ModelSpec, config: Any) -> dict[str, Any]:
    if transformers.utils.cached_file(
        spec.checkpoint.source,
        transformers.utils.GENERATION_CONFIG_NAME,
        revision=spec.checkpoint.commit,
        _raise_exceptions_for_missing_entries=False,
    ):
        return _from_pretrained(GenerationConfig, spec).to_diff_dict()
    return GenerationConfig.from_model_config(config).to_diff_dict()


def _longest_context(config: Any) -> int:
    config = config.get_text_config()
    is_recurrent = set(getattr(config, "layer_types", None) or ()) == {"linear_attention"}
    return getattr(config, "max_position_embeddings", None) or (
        _RECURRENT_CONTEXT if is_recurrent else _FALLBACK_CONTEXT
    )


def within_own_context(spec: ModelSpec, config: Any) -> ModelSpec:
    fitted = spec.max_model_len and min(spec.max_model_len, _longest_context(config))
    return msgspec.structs.replace(spec, max_model_len=fitted)


def _context_length(spec: ModelSpec, config: Any) -> int:
    longest = _longest_context(config)
    if spec.max_model_len is None:
        # LongRoPE changes the angles of all positions once a text is long. We fix one set, by default the short one.
        rope = getattr(config, "rope_parameters", None) or {}
        return rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else longest
    if spec.max_model_len > longest:
        raise ConfigError(
            f"max_model_len is {spec.max_model_len}, but {spec.checkpoint.source} has {longest} positions"
        )
    return spec.max_model_len


def count_weight_bytes(spec: ModelSpec, config: Any) -> int:
    """What the weights will take, known before any is downloaded."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, trust_remote_code=False)
    return sum(weight.numel() * (1 if spec.quantization else weight.element_size()) for weight in model.parameters())


def load_model(spec: ModelSpec, config: Any) -> Any:
    """Weights keep the checkpoint's precision, unless a 16-bit dtype is named."""
    transformers.utils.logging.disable_progress_bar()
    model, report = _from_pretrained(
        AutoModelForCausalLM,
        spec,
        config=config,
        dtype="auto" if spec.dtype == "float32" else spec.dtype,
        attn_implementation="eager",
        trust_remote_code=False,
        output_loading_info=True,
    )
    if missing := sorted(report["missing_keys"]):
        raise ConfigError(f"{spec.checkpoint.source} lacks {len(missing)} of its weights, such as {missing[0]}")
    return model.eval().requires_grad_(False)
