"""Tiny random models with a byte-level tokenizer, saved as real checkpoints."""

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
FAMILIES = {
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


def make_tokenizer(corpus=_CORPUS):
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


def save_model(folder, family="llama", dtype="float32", seed=0, noise=0.0, generation=None, **overrides):
    """With `noise`, the weights are a blurred copy of the seed's: a drafter that is right some of the time."""
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(family, **_COMMON | FAMILIES.get(family, {}) | overrides)
    )
    with torch.no_grad():
        for weight in model.parameters():
            if weight.ndim == 1:  # gains and biases start out constant, which would hide a mix-up
                weight += 0.1 * torch.randn_like(weight)
        for weight in model.parameters():
            weight += noise * weight.std().nan_to_num() * torch.randn_like(weight)
    model.generation_config.update(**generation or {})
    model.to(getattr(torch, dtype)).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return str(folder)


def load_stock(folder, dtype=torch.float32):
    plain = {"attn_implementation": "eager", "experts_implementation": "eager"}
    return AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, **plain).eval()


@torch.no_grad()
def stock_logits(model, tokens):
    return model(torch.tensor([tokens]), use_cache=False).logits[0].float()


def stock_greedy(model, prompt, count, **options):
    tokens = torch.tensor([prompt])
    options = {"eos_token_id": None, "pad_token_id": EOS, "do_sample": False} | options
    return model.generate(tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=count, **options)[
        0, len(prompt) :
    ].tolist()
