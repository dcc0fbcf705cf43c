"""Names the parts of plain pre-norm decoders, so that a backend can run a whole forward pass as one piece."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn

from outrider.models.hidden_states import HiddenStateBuffer
from outrider.models.traits import ModelTraits


@dataclass(frozen=True)
class LayerLayout:
    attention_norm: nn.Module
    qkv: tuple[nn.Module, ...]  # three linear layers, or one that gives all three
    attention_out: nn.Module
    mlp_norm: nn.Module | None = None
    up: tuple[nn.Module, ...] = ()  # the layer to activate, then the one that multiplies it, if any; or both in one
    activation: nn.Module | None = None
    down: nn.Module | None = None
    query_norm: nn.Module | None = None
    key_norm: nn.Module | None = None
    mixer: nn.Module | None = None  # a `ScalarDecayMixer` in place of attention, between `qkv` and `attention_out`


@dataclass(frozen=True)
class DecoderLayout:
    embed: Callable[[Tensor, Tensor], Tensor]  # tokens, positions
    rotations: tuple[Tensor, Tensor] | None  # cosines and sines, [positions, rotated part of a head]
    layers: list[LayerLayout]
    final_norm: nn.Module
    lm_head: nn.Module
    branch_scale: float = 1.0  # of all that is added to the residual
    logit_scale: float = 1.0
    aux_buffer: HiddenStateBuffer | None = None

    def rowwise_parts(self) -> list[nn.Module]:
        """Its norms and activations."""
        parts = [self.final_norm]
        for layer in self.layers:
            parts += [layer.attention_norm]
            parts += filter(None, (layer.mlp_norm, layer.activation, layer.query_norm, layer.key_norm))
        return parts


def _mixer_layer(norm: nn.Module, mixer: Any) -> LayerLayout:
    return LayerLayout(norm, qkv=(mixer.original.in_proj,), attention_out=mixer.original.out_proj, mixer=mixer)


def _layer(layer: Any, mlp_norm: nn.Module, up: tuple[Any, ...], activation: Any, down: Any) -> LayerLayout:
    """Attention or a recurrent mixer, then an MLP."""
    if attention := getattr(layer, "self_attn", None):
        qkv = (attention.q_proj, attention.k_proj, attention.v_proj)
        query_norm, key_norm = getattr(attention, "q_norm", None), getattr(attention, "k_norm", None)
        mixing = LayerLayout(layer.input_layernorm, qkv, attention.o_proj, query_norm=query_norm, key_norm=key_norm)
    else:
        mixing = _mixer_layer(layer.input_layernorm, layer.mamba)
    return replace(mixing, mlp_norm=mlp_norm, up=up, activation=activation, down=down)


def _gated_layer(layer: Any, mlp_norm: nn.Module, mlp: Any) -> LayerLayout:
    return _layer(layer, mlp_norm, up=(mlp.gate_proj, mlp.up_proj), activation=mlp.act_fn, down=mlp.down_proj)


def _llama(decoder: Any, lm_head: nn.Module) -> DecoderLayout:
    layers = [_gated_layer(layer, layer.post_attention_layernorm, layer.mlp) for layer in decoder.layers]
    rotations = decoder.rotary_emb.table()
    return DecoderLayout(lambda tokens, _: decoder.embed_tokens(tokens), rotations, layers, decoder.norm, lm_head)


def _gpt2(decoder: Any, lm_head: nn.Module) -> DecoderLayout:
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
    return DecoderLayout(lambda tokens, at: decoder.wte(tokens) + decoder.wpe(at), None, layers, decoder.ln_f, lm_head)


def _mamba2(decoder: Any, lm_head: nn.Module) -> DecoderLayout:
    layers = [_mixer_layer(layer.norm, layer.mixer) for layer in decoder.layers]
    return DecoderLayout(lambda tokens, _: decoder.embeddings(tokens), None, layers, decoder.norm_f, lm_head)


def _bamba(decoder: Any, lm_head: nn.Module) -> DecoderLayout:
    layers = [_gated_layer(layer, layer.pre_ff_layernorm, layer.feed_forward) for layer in decoder.layers]
    rotations, norm = decoder.rotary_emb.table(), decoder.final_layernorm
    return DecoderLayout(lambda tokens, _: decoder.embed_tokens(tokens), rotations, layers, norm, lm_head)


def _granite_hybrid(decoder: Any, lm_head: nn.Module) -> DecoderLayout | None:
    config = decoder.config
    if config.num_local_experts:
        return None
    layers = []
    for layer in decoder.layers:
        mlp, norm = layer.shared_mlp, layer.post_attention_layernorm
        layers.append(_layer(layer, norm, (mlp.input_linear,), mlp.activation, mlp.output_linear))
    return DecoderLayout(
        embed=lambda tokens, _: decoder.embed_tokens(tokens) * config.embedding_multiplier,
        rotations=decoder.rotary_emb.table() if decoder.rotary_emb else None,
        layers=layers,
        final_norm=decoder.norm,
        lm_head=lm_head,
        branch_scale=config.residual_multiplier,
        logit_scale=ModelTraits(config).logit_scale,
    )


# By model type, since other families have the same parts and small differences in how they join them.
_READERS: dict[str, Callable[[Any, nn.Module], DecoderLayout | None]]
_READERS = {"llama": _llama, "mistral": _llama, "qwen2": _llama, "qwen3": _llama, "gpt2": _gpt2}
_READERS |= {"mamba2": _mamba2, "bamba": _bamba, "granitemoehybrid": _granite_hybrid}


def find_layout(decoder: Any, lm_head: nn.Module) -> DecoderLayout | None:
    reader = _READERS.get(decoder.config.model_type)
    return reader(decoder, lm_head) if reader else None
