"""Names the parts of plain pre-norm decoders, so that a backend can run a whole pass as one piece."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn


@dataclass(frozen=True)
class LayerLayout:
    attention_norm: nn.Module
    qkv: tuple[nn.Module, ...]  # three linear layers, or one that gives all three
    attention_out: nn.Module
    mlp_norm: nn.Module
    up: tuple[nn.Module, ...]  # the layer to activate, then the one that multiplies it, if any
    activation: nn.Module
    down: nn.Module
    query_norm: nn.Module | None = None
    key_norm: nn.Module | None = None


@dataclass(frozen=True)
class DecoderLayout:
    embed: Callable[[Tensor, Tensor], Tensor]  # tokens, positions
    rotations: tuple[Tensor, Tensor] | None  # cosines and sines, [positions, head size]
    layers: list[LayerLayout]
    final_norm: nn.Module
    head: nn.Module


def _llama(decoder: Any, head: nn.Module) -> DecoderLayout:
    layers = [
        LayerLayout(
            attention_norm=layer.input_layernorm,
            qkv=(layer.self_attn.q_proj, layer.self_attn.k_proj, layer.self_attn.v_proj),
            query_norm=getattr(layer.self_attn, "q_norm", None),
            key_norm=getattr(layer.self_attn, "k_norm", None),
            attention_out=layer.self_attn.o_proj,
            mlp_norm=layer.post_attention_layernorm,
            up=(layer.mlp.gate_proj, layer.mlp.up_proj),
            activation=layer.mlp.act_fn,
            down=layer.mlp.down_proj,
        )
        for layer in decoder.layers
    ]
    rotations = decoder.rotary_emb.table()
    return DecoderLayout(lambda tokens, _: decoder.embed_tokens(tokens), rotations, layers, decoder.norm, head)


def _gpt2(decoder: Any, head: nn.Module) -> DecoderLayout:
    layers = [
        LayerLayout(
            attention_norm=layer.ln_1,
            qkv=(layer.attn.c_attn,),
            attention_out=layer.attn.c_proj,
            mlp_norm=layer.ln_2,
            up=(layer.mlp.c_fc,),
            activation=layer.mlp.act,
            down=layer.mlp.c_proj,
        )
        for layer in decoder.h
    ]
    return DecoderLayout(lambda tokens, at: decoder.wte(tokens) + decoder.wpe(at), None, layers, decoder.ln_f, head)


# By model type, since other families have the same parts and small differences in how they join them.
_READERS = {"llama": _llama, "mistral": _llama, "qwen2": _llama, "qwen3": _llama, "gpt2": _gpt2}


def find_layout(decoder: Any, head: nn.Module) -> DecoderLayout | None:
    reader = _READERS.get(decoder.config.model_type)
    return reader(decoder, head) if reader else None
