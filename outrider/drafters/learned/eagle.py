"""EAGLE and EAGLE-2: a decoder layer that predicts the target's next hidden state."""

import torch
from torch import Tensor, nn

from outrider.drafters.learned.base import Config, LearnedHead, Tensors, random_weight, scale_weight, token_map
from outrider.drafters.learned.decoder_layer import MAX_DEPTH, DecoderLayer, Shape, untrained_layer
from outrider.drafters.learned.files import Files
from outrider.drafters.learned.target import Target
from outrider.drafters.learned.weights import Weights
from outrider.models.draft_head import Attend

_MAX_LAYERS = 3  # a checkpoint with more is a draft model, and its weights need not be fetched to tell


class Eagle(LearnedHead):
    renames = ((r"^(model\.)+", ""),)
    max_depth, num_stages, trained_depth = MAX_DEPTH, 2, 2

    @staticmethod
    def recognizes(files: Files) -> bool:
        """The original's config is that of a plain Llama, so only its tensors tell."""
        if files.config.get("model_type") == "eagle":
            return True
        is_small = files.config.get("num_hidden_layers", _MAX_LAYERS + 1) <= _MAX_LAYERS
        return is_small and not {"fc.weight", "model.fc.weight"}.isdisjoint(files.file_of_tensor)

    def _build(self, config: Config, weights: Weights, target: Target) -> None:
        decoder = config["model"] if isinstance(config.get("model"), dict) else config
        shape = Shape(decoder)
        target.expect("hidden size", shape.hidden_size, target.hidden_size)
        target.expect("vocabulary size", decoder.get("vocab_size"), target.vocab_size)
        width = self.state_width = target.hidden_size
        self.embedding = self._build_embedding(target)
        self.fc = weights.linear("fc", width, 2 * width)
        indices = range(max(1, weights.count("layers.{}.self_attn.q_proj")))
        layers = [DecoderLayer(shape, weights, index, width, self.context) for index in indices]
        self.layers, self.attention = nn.ModuleList(layers), tuple(layer.spec for layer in layers)
        self.norms = nn.ModuleList(
            weights.norm_if_any(f"layers.{index}.input_layernorm", width, shape.rms_norm_eps) for index in indices
        )
        self.final_norm = weights.norm_if_any("norm", width, shape.rms_norm_eps)
        self._build_lm_heads(["lm_head"], token_map(config, weights, target), target)

    def advance(self, inputs: Tensor, tokens: Tensor, positions: Tensor, stage: int, attend: Attend) -> Tensor:
        states = self.fc(torch.cat([self.embedding(tokens), inputs], dim=1))
        for layer, norm in zip(self.layers, self.norms, strict=True):
            states = layer(states, norm(states), positions, attend)
        return self.final_norm(states)

    @staticmethod
    def untrained(target: Target, common_tokens: Tensor) -> tuple[Config, Tensors]:
        width = target.hidden_size
        config, tensors = untrained_layer(target, width)
        config |= {"architectures": ["LlamaForCausalLM"], "bias": False}
        return config, tensors | {"fc.weight": random_weight(width, 2 * width)}

    def start_training(self, target: Target, aux_sizes: Tensor, final_sizes: Tensor) -> None:
        """With no norm at either end, its states have the sizes of the target's."""
        super().start_training(target, aux_sizes, final_sizes)
        [layer] = self.layers
        assert isinstance(layer, DecoderLayer)
        input_sizes = torch.cat([target.embedding.float().std().expand_as(aux_sizes), aux_sizes])
        scale_weight(self.fc, aux_sizes[:, None] / input_sizes)
        for reader in (layer.query, layer.key, layer.value):
            scale_weight(reader, 1 / aux_sizes)
        for writer in (layer.out, layer.down):
            scale_weight(writer, aux_sizes[:, None])
