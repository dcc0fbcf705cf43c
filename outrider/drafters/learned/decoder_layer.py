"""The Llama layer that both kinds of EAGLE are built on, with the caller's attention."""

import torch
from torch import Tensor, nn
from transformers import LlamaConfig
from transformers.activations import ACT2FN
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding, rotate_half

from outrider.drafters.learned.base import Config, Tensors, random_weight
from outrider.drafters.learned.target import Target
from outrider.drafters.learned.weights import Weights
from outrider.models.backend import AttentionSpec
from outrider.models.draft_head import Attend
from outrider.models.swapping import RotaryTable

MAX_DEPTH = 8  # each depth takes a forward pass of its own, and heads are trained on far fewer
_ROTARY_KEYS = ("max_position_embeddings", "rope_theta", "rope_scaling", "rope_parameters")


class Shape:
    def __init__(self, config: Config) -> None:
        self.hidden_size: int = config["hidden_size"]
        self.rms_norm_eps: float = config.get("rms_norm_eps", 1e-6)
        self.activation: str = config.get("hidden_act", "silu")
        num_heads = config["num_attention_heads"]
        size = config.get("head_dim") or self.hidden_size // num_heads
        num_kv_heads = config.get("num_key_value_heads") or num_heads
        self.attention = AttentionSpec(num_heads, num_kv_heads, head_size=size, scale=size**-0.5)
        self._rotary = {key: config[key] for key in _ROTARY_KEYS if config.get(key) is not None}
        if "mrope_section" in self._rotary.get("rope_scaling", ()):  # for text, its three axes are one
            del self._rotary["rope_scaling"]

    def rotations(self, context: int) -> tuple[Tensor, Tensor]:
        config = LlamaConfig(hidden_size=self.attention.head_size, num_attention_heads=1, **self._rotary)
        return RotaryTable(LlamaRotaryEmbedding(config), context, torch.device("cpu")).table()


class DecoderLayer(nn.Module):
    cosines: Tensor
    sines: Tensor

    def __init__(self, shape: Shape, weights: Weights, index: int, input_width: int, context: int) -> None:
        super().__init__()
        width, size, name = shape.hidden_size, shape.attention.head_size, f"layers.{index}"
        self.index = index
        self.spec = shape.attention
        self.query = weights.linear(f"{name}.self_attn.q_proj", self.spec.num_heads * size, input_width)
        self.key = weights.linear(f"{name}.self_attn.k_proj", self.spec.num_kv_heads * size, input_width)
        self.value = weights.linear(f"{name}.self_attn.v_proj", self.spec.num_kv_heads * size, input_width)
        self.query_norm = weights.norm_if_any(f"{name}.self_attn.q_norm", size, shape.rms_norm_eps)
        self.key_norm = weights.norm_if_any(f"{name}.self_attn.k_norm", size, shape.rms_norm_eps)
        self.out = weights.linear(f"{name}.self_attn.o_proj", width, self.spec.num_heads * size)
        self.mlp_norm = weights.norm(f"{name}.post_attention_layernorm", width, shape.rms_norm_eps)
        self.gate = weights.linear(f"{name}.mlp.gate_proj", None, width)
        self.up = weights.linear(f"{name}.mlp.up_proj", self.gate.out_features, width)
        self.down = weights.linear(f"{name}.mlp.down_proj", width, self.gate.out_features)
        self.activation = ACT2FN[shape.activation]
        for table_name, table in zip(("cosines", "sines"), shape.rotations(context), strict=True):
            self.register_buffer(table_name, table, persistent=False)

    def forward(self, residual: Tensor, inputs: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        """`inputs` is what attention reads, already normed."""
        cosines, sines = (table.index_select(0, positions)[:, None] for table in (self.cosines, self.sines))
        queries, keys, values = (
            part(inputs).unflatten(1, (-1, self.spec.head_size)) for part in (self.query, self.key, self.value)
        )
        normed_heads = self.query_norm(queries), self.key_norm(keys)
        queries, keys = (heads * cosines + rotate_half(heads) * sines for heads in normed_heads)
        residual = residual + self.out(attend(self.index, queries, keys, values).flatten(1))
        normed = self.mlp_norm(residual)
        return residual + self.down(self.activation(self.gate(normed)) * self.up(normed))


def untrained_layer(target: Target, input_width: int) -> tuple[Config, Tensors]:
    """Any kind of model can be the target, so only the width is taken from it."""
    width = target.hidden_size
    size = next(size for size in (64, 32, 16, 8, 4, 2) if width % size == 0)
    num_heads, inner = width // size, 64 * -(-2 * width // 64)
    num_kv_heads = num_heads // next(group for group in (4, 3, 2, 1) if num_heads % group == 0)
    config = {
        "model_type": "llama",
        "num_hidden_layers": 1,
        "hidden_size": width,
        "intermediate_size": inner,
        "num_attention_heads": num_heads,
        "num_key_value_heads": num_kv_heads,
        "head_dim": size,
        "hidden_act": "silu",
        "rms_norm_eps": 1e-6,
        "rope_theta": 10000.0,
        "max_position_embeddings": target.context,
        "vocab_size": target.vocab_size,
        "tie_word_embeddings": False,
    }
    shapes = {
        "self_attn.q_proj": (width, input_width),
        "self_attn.k_proj": (num_kv_heads * size, input_width),
        "self_attn.v_proj": (num_kv_heads * size, input_width),
        "self_attn.o_proj": (width, width),
        "mlp.gate_proj": (inner, width),
        "mlp.up_proj": (inner, width),
        "mlp.down_proj": (width, inner),
    }
    tensors = {f"layers.0.{name}.weight": random_weight(*shape) for name, shape in shapes.items()}
    return config, tensors | {"layers.0.post_attention_layernorm.weight": torch.ones(width)}
