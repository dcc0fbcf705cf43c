"""Tiny random models with a byte-level tokenizer, saved as real checkpoints."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

EOS, IM_START = 0, 1
VOCAB_SIZE = 300
CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_CORPUS = ['the quick brown fox and the other thing {"name": "value", "number": 10, "true": false} then there']

# Odd widths, so that no kernel gets whole vectors or panels. With the default small weights a model
# would ignore its context, and pass any test of the cache.
_COMMON = {"vocab_size": VOCAB_SIZE, "eos_token_id": EOS, "bos_token_id": IM_START, "pad_token_id": EOS}
_DECODER = {
    "hidden_size": 72,
    "intermediate_size": 109,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 12,
    "max_position_embeddings": 512,
    "initializer_range": 0.15,
}
_ALTERNATING = {"sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"]}
FAMILIES: dict[str, dict[str, Any]] = {
    "llama": _DECODER,
    "mistral": _DECODER | {"sliding_window": 9},
    "qwen2": _DECODER | _ALTERNATING | {"use_sliding_window": True},
    "qwen3": _DECODER | {"head_dim": 40},
    "gemma2": _DECODER
    | _ALTERNATING
    | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 5.0, "tie_word_embeddings": False},
    "gemma3_text": _DECODER | _ALTERNATING | {"query_pre_attn_scalar": 12, "tie_word_embeddings": False},
    "phi3": _DECODER | {"partial_rotary_factor": 0.5, "original_max_position_embeddings": 512},
    "opt": {
        "hidden_size": 72,
        "ffn_dim": 109,
        "word_embed_proj_dim": 40,
        "num_hidden_layers": 2,
        "num_attention_heads": 6,
        "max_position_embeddings": 512,
        "init_std": 0.15,
    },
    "gpt2": {"n_embd": 72, "n_inner": 109, "n_layer": 2, "n_head": 6, "n_positions": 512, "initializer_range": 0.15},
    "mixtral": _DECODER | {"num_local_experts": 5, "num_experts_per_tok": 3},
    "qwen2_moe": _DECODER
    | {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 37, "shared_expert_intermediate_size": 21},
}

_MAMBA = {"hidden_size": 36, "state_size": 7, "num_hidden_layers": 2, "initializer_range": 0.3}
_MAMBA2_LAYER = {
    "mamba_n_heads": 6,
    "mamba_d_head": 24,
    "mamba_n_groups": 2,
    "mamba_d_state": 7,
    "mamba_chunk_size": 16,
}
_MIXED = {"num_hidden_layers": 3, "layer_types": ["linear_attention", "full_attention", "linear_attention"]}
RECURRENT_FAMILIES: dict[str, dict[str, Any]] = {
    "mamba": _MAMBA | {"tie_word_embeddings": False},
    "falcon_mamba": _MAMBA | {"tie_word_embeddings": False},
    "mamba2": _MAMBA | {"num_heads": 4, "head_dim": 18, "n_groups": 2, "chunk_size": 16},
    "jamba": _DECODER | {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 3, "mamba_d_state": 7},
    "bamba": _DECODER | _MAMBA2_LAYER | {"attn_layer_indices": [1]},
    "zamba2": {name: value for name, value in _DECODER.items() if name != "head_dim"}
    | {"num_hidden_layers": 3, "layers_block_type": ["linear_attention", "hybrid", "hybrid"], "n_mamba_heads": 6}
    | {"mamba_d_state": 7, "chunk_size": 16, "adapter_rank": 5, "use_mem_rope": True},
    "falcon_h1": _DECODER
    | _MAMBA2_LAYER
    | {"mamba_d_ssm": 144, "mamba_rms_norm": True, "lm_head_multiplier": 0.7, "ssm_in_multiplier": 1.2}
    | {"ssm_multipliers": [0.9, 1.1, 0.8, 1.2, 0.7]},
    "granitemoehybrid": _DECODER
    | _MAMBA2_LAYER
    | _MIXED
    | {"num_local_experts": 0, "shared_intermediate_size": 53, "residual_multiplier": 0.4, "logits_scaling": 1.5}
    | {"embedding_multiplier": 2.0, "attention_multiplier": 0.3, "rms_norm_eps": 0.01},
    "lfm2": _DECODER | {"layer_types": ["conv", "full_attention"], "block_multiple_of": 7, "conv_bias": True},
    "qwen3_next": _DECODER
    | _MIXED
    | {"head_dim": 16, "linear_key_head_dim": 11, "linear_value_head_dim": 18}
    | {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "num_experts": 3, "num_experts_per_tok": 2}
    | {"moe_intermediate_size": 37, "shared_expert_intermediate_size": 21},
}


def make_tokenizer(corpus: Sequence[str] = _CORPUS) -> Any:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB_SIZE,
        special_tokens=["<|im_end|>", "<|im_start|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(corpus, trainer)
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        eos_token="<|im_end|>",
        unk_token="<|im_end|>",
        pad_token="<|im_end|>",
        chat_template=CHAT_TEMPLATE,
    )


def save_model(
    folder: Path,
    family: str = "llama",
    dtype: str = "float32",
    seed: int = 0,
    noise: float = 0.0,
    generation: dict[str, Any] | None = None,
    **overrides: Any,
) -> str:
    """With `noise`, the weights are a blurred copy of the seed's: a drafter that is right some of the time."""
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(family, **_COMMON | (FAMILIES | RECURRENT_FAMILIES).get(family, {}) | overrides)
    )
    with torch.no_grad():
        for weight in model.parameters():
            if weight.ndim == 1:  # gains and biases start out constant, which would hide a mix-up
                weight += 0.1 * torch.randn_like(weight)
        for name, weight in model.named_parameters():
            if name.endswith("A_log"):  # by default most states fade within a token or two
                weight -= 4
        for weight in model.parameters():
            weight += noise * weight.std().nan_to_num() * torch.randn_like(weight)
    model.generation_config.update(**generation or {})
    model.to(getattr(torch, dtype)).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return str(folder)


def load_hf_model(folder: str, dtype: torch.dtype = torch.float32) -> Any:
    plain = {"attn_implementation": "eager", "experts_implementation": "eager"}
    return AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, **plain).eval()


@torch.no_grad()
def hf_logits(model: Any, tokens: list[int]) -> torch.Tensor:
    return model(torch.tensor([tokens]), use_cache=False).logits[0].float()
