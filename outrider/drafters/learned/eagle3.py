"""EAGLE-3: a decoder layer that reads three depths of the target, and has a small vocabulary of its own."""

import torch
from torch import Tensor, nn

from outrider.drafters.learned.base import Config, LearnedHead, Tensors, random_weight, scale_weight
from outrider.drafters.learned.decoder_layer import MAX_DEPTH, DecoderLayer, Shape, untrained_layer
from outrider.drafters.learned.files import Files
from outrider.drafters.learned.target import Target
from outrider.drafters.learned.weights import Weights
from outrider.models.draft_head import Attend
from outrider.models.hidden_states import FINAL

_LAYER_IDS = "eagle_aux_hidden_state_layer_ids"
_MAX_PADDING = 0.002  # configs for one tokenizer pad its vocabulary differently


class Eagle3(LearnedHead):
    renames = ((r"^model\.", ""), (r"^midlayer\.", "layers.0."))
    ignored = r"rotary_emb\.|^t2d$|^verifier_"
    max_depth, num_stages, trained_depth = MAX_DEPTH, 2, 2

    @staticmethod
    def recognizes(files: Files) -> bool:
        names = [files.config.get("speculators_model_type"), *(files.config.get("architectures") or ())]
        return "draft_vocab_size" in files.config or any("eagle3" in str(name).lower() for name in names)

    @staticmethod
    def aux_layer_ids(config: Config, target: Target) -> tuple[int, ...]:
        count, nested = target.num_layers, config.get("eagle_config") or {}
        if not nested.get("use_aux_hidden_state", True):
            return (FINAL,)
        # SpecForge numbers the layer that a state leaves, and the others the layer that it enters.
        aux_layer_ids = (
            config.get(_LAYER_IDS) or [id_ + 1 for id_ in nested.get(_LAYER_IDS) or ()] or [2, count // 2, count - 3]
        )
        if not 0 <= min(aux_layer_ids) <= max(aux_layer_ids) <= count:
            raise target.mismatch(f"it reads the layers {aux_layer_ids}, and the target has {count}")
        return tuple(aux_layer_ids)

    def _build(self, config: Config, weights: Weights, target: Target) -> None:
        decoder = config.get("transformer_layer_config") or config
        shape, aux_layer_ids = Shape(decoder), self.aux_layer_ids(config, target)
        width, eps = shape.hidden_size, shape.rms_norm_eps
        target.expect("hidden size", config.get("target_hidden_size") or width, target.hidden_size)
        if abs(decoder.get("vocab_size", 0) - target.vocab_size) > _MAX_PADDING * target.vocab_size:
            target.expect("vocabulary size", decoder.get("vocab_size"), target.vocab_size)
        self.state_width = width
        self.embedding = self._build_embedding(target)
        self.aux_norm = weights.norm_if_any("input_norm", self.aux_width, eps)
        self.aux_layer_norms = nn.ModuleList(
            weights.norm(f"fc_norm.{index}", target.hidden_size, eps) for index in range(weights.count("fc_norm.{}"))
        )
        self.fc: nn.Module = nn.Identity()
        if aux_layer_ids == (FINAL,):
            weights.take_any("fc.weight", None, None)
        else:
            self.fc = weights.linear("fc", width, self.aux_width)
        self.token_norm = weights.norm("layers.0.input_layernorm", width, eps)
        self.state_norm = weights.norm("layers.0.hidden_norm", width, eps)
        self.layer = DecoderLayer(shape, weights, 0, 2 * width, self.context)
        self.attention = (self.layer.spec,)
        self.final_norm = weights.norm("norm", width, eps)
        offsets = weights.take_any("d2t", None)
        self.tokens = None if offsets is None else offsets + torch.arange(len(offsets))
        self._build_lm_heads(["lm_head"], self.tokens, target)
        self.norms_residual, self.norms_output = config.get("norm_before_residual"), config.get("norm_output")

    def advance(self, inputs: Tensor, tokens: Tensor, positions: Tensor, stage: int, attend: Attend) -> Tensor:
        states = inputs if stage else self._combine(inputs)
        normed = self.state_norm(states)
        joined = torch.cat([self.token_norm(self.embedding(tokens)), normed], dim=1)
        states = self.layer(normed if self.norms_residual else states, joined, positions, attend)
        return self.final_norm(states) if self.norms_output else states

    def predict(self, states: Tensor, stage: int) -> Tensor:
        return states if self.norms_output else self.final_norm(states)

    def _combine(self, aux_states: Tensor) -> Tensor:
        aux_states = self.aux_norm(aux_states)
        if self.aux_layer_norms:
            parts = zip(self.aux_layer_norms, aux_states.chunk(len(self.aux_layer_norms), dim=1), strict=True)
            aux_states = torch.cat([norm(part) for norm, part in parts], dim=1)
        return self.fc(aux_states)

    @staticmethod
    def trained_aux_layer_ids(target: Target) -> tuple[int, ...]:
        return min(2, target.num_layers - 1), target.num_layers // 2, target.num_layers - 1

    @staticmethod
    def untrained(target: Target, common_tokens: Tensor) -> tuple[Config, Tensors]:
        width = target.hidden_size
        config, tensors = untrained_layer(target, 2 * width)
        config |= {
            "architectures": ["LlamaForCausalLMEagle3"],
            "draft_vocab_size": len(common_tokens),
            _LAYER_IDS: list(Eagle3.trained_aux_layer_ids(target)),
        }
        norms = ("layers.0.input_layernorm", "layers.0.hidden_norm", "norm")
        tensors |= {f"{name}.weight": torch.ones(width) for name in norms}
        tensors |= {"fc.weight": random_weight(width, 3 * width), "lm_head.weight": target.output[common_tokens]}
        return config, tensors | {"d2t": common_tokens - torch.arange(len(common_tokens))}

    def start_training(self, target: Target, aux_sizes: Tensor, final_sizes: Tensor) -> None:
        super().start_training(target, aux_sizes, final_sizes)
        scale_weight(self.fc, 1 / aux_sizes)
        scale_weight(self.final_norm, final_sizes)

    def trained(self) -> Tensors:
        assert self.tokens is not None and self.columns is not None
        tensors = {name.replace("layers.0.", "midlayer."): each for name, each in super().trained().items()}
        if len(self.tokens) == len(self.columns):  # vLLM then has no place for a map
            return tensors
        return tensors | {"d2t": self.tokens - torch.arange(len(self.tokens)), "t2d": self.columns < len(self.tokens)}
