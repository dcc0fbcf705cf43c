"""Medusa: a small residual network for each depth, all of which read the target's last hidden state."""

import torch
from torch import Tensor, nn

from outrider.drafters.learned.base import Config, LearnedHead, Tensors, scale_weight, token_map
from outrider.drafters.learned.files import Files
from outrider.drafters.learned.target import Target
from outrider.drafters.learned.weights import Weights
from outrider.models.draft_head import Attend


class Medusa(LearnedHead):
    renames = (
        (r"^medusa_heads?\.", ""),
        (r"^(\d+)\.(\d+)\.linear\.", r"blocks.\1.layers.\2."),
        (r"^(\d+)\.\d+\.weight$", r"lm_heads.\1.weight"),
    )
    trained_depth = 2

    @staticmethod
    def recognizes(files: Files) -> bool:
        return files.config.get("model_type") == "medusa" or "medusa_num_heads" in files.config

    def _build(self, config: Config, weights: Weights, target: Target) -> None:
        first = "blocks.0.layers.0"
        target.expect("hidden size", (weights.shape(first) or [None])[-1], target.hidden_size)
        target.expect("vocabulary size", config.get("vocab_size"), target.vocab_size)
        width = self.state_width = target.hidden_size
        # Configs are known to misstate the number of heads and whether they have biases.
        self.max_depth = self.num_stages = max(1, weights.count("blocks.{}.layers.0"))
        layers = range(max(1, weights.count("blocks.0.layers.{}")))
        self.blocks = nn.ModuleList(
            nn.ModuleList(weights.linear(f"blocks.{stage}.layers.{layer}", width, width) for layer in layers)
            for stage in range(self.num_stages)
        )
        self.activation = nn.SiLU()
        names = [f"lm_heads.{stage}" for stage in range(weights.count("lm_heads.{}"))] or ["lm_head"]
        self._build_lm_heads(names, token_map(config, weights, target), target)
        self.logit_scale = config.get("logit_scale") or 1.0

    def advance(self, inputs: Tensor, tokens: Tensor, positions: Tensor, stage: int, attend: Attend) -> Tensor:
        return inputs

    def predict(self, states: Tensor, stage: int) -> Tensor:
        for layer in self.blocks[stage].children():
            states = states + self.activation(layer(states))
        return states * self.logit_scale

    @staticmethod
    def untrained(target: Target, common_tokens: Tensor) -> tuple[Config, Tensors]:
        width, num_heads, num_layers = target.hidden_size, Medusa.trained_depth, 2
        config = {
            "model_type": "medusa",
            "architectures": ["MedusaModel"],
            "hidden_size": width,
            "vocab_size": target.vocab_size,
            "truncated_vocab_size": target.vocab_size,  # vLLM 0.32 fails to load a smaller one
            "num_heads": num_heads,
            "num_hidden_layers": num_layers,
            "medusa_fc_bias": True,
            "original_lm_head": True,
        }
        tensors = {"lm_head.weight": target.output}
        for name in (f"blocks.{head}.layers.{layer}" for head in range(num_heads) for layer in range(num_layers)):
            tensors |= {f"{name}.weight": torch.zeros(width, width), f"{name}.bias": torch.zeros(width)}
        return config, tensors

    def start_training(self, target: Target, aux_sizes: Tensor, final_sizes: Tensor) -> None:
        super().start_training(target, aux_sizes, final_sizes)
        for block in self.blocks:
            for layer in block.children():
                scale_weight(layer, aux_sizes[:, None] / aux_sizes)
