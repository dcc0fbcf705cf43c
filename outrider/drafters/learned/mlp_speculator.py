"""IBM's MLP speculator: each stage mixes the state with the last token's embedding."""

import math

import torch
from torch import Tensor, nn

from outrider.drafters.learned.base import Config, LearnedHead, Tensors, random_weight, scale_weight
from outrider.drafters.learned.files import Files
from outrider.drafters.learned.target import Target
from outrider.drafters.learned.weights import RmsNorm, Weights
from outrider.models.draft_head import Attend, of_stage
from outrider.models.swapping import linear_of

_EPSILON = 1e-6


class MlpSpeculator(LearnedHead):
    renames = ((r"^speculator\.", ""),)
    ignored = r"^(emb|proj|ln|head)\.\d+\."  # a tied file may repeat them for each stage
    trained_depth = 2

    @staticmethod
    def recognizes(files: Files) -> bool:
        return files.config.get("model_type") == "mlp_speculator"

    def _build(self, config: Config, weights: Weights, target: Target) -> None:
        target.expect("hidden size", config["emb_dim"], target.hidden_size)
        target.expect("vocabulary size", config["vocab_size"], target.vocab_size)
        width = self.state_width = config.get("inner_dim") or target.hidden_size
        self.max_depth = self.num_stages = count = config["n_predict"]
        own = range(1 if config.get("tie_weights") else count)
        tables = (weights.take(f"emb.{stage}.weight", target.vocab_size, width) for stage in own)
        self.embeddings = nn.ModuleList(map(nn.Embedding.from_pretrained, tables))
        self.norms = nn.ModuleList(weights.norm(f"ln.{stage}", width, _EPSILON) for stage in own)
        self.lm_heads = nn.ModuleList(weights.linear(f"head.{stage}", target.vocab_size, width) for stage in own)
        self.projections = nn.ModuleList(
            weights.linear(f"proj.{stage}", width, self.input_width(stage)) for stage in range(min(count, len(own) + 1))
        )
        self.input_norm: nn.Module = nn.Identity()
        if config.get("scale_input"):
            self.input_norm = RmsNorm(torch.full((target.hidden_size,), math.sqrt(0.5)), None, _EPSILON)
        self.state_share = 0.5 ** (0.5 / count)
        self.token_share = math.sqrt((1 - self.state_share**2) * width / 2)
        # Training learns these two in place of the big tables, which are then the target's times these.
        self.after_embedding: nn.Module = nn.Identity()
        self.before_output: nn.Module = nn.Identity()

    def advance(self, inputs: Tensor, tokens: Tensor, positions: Tensor, stage: int, attend: Attend) -> Tensor:
        projected = of_stage(self.projections, stage)(inputs if stage else self.input_norm(inputs))
        embedded = self.after_embedding(of_stage(self.embeddings, stage)(tokens))
        mixed = self.state_share * projected + self.token_share * embedded
        return nn.functional.gelu(of_stage(self.norms, stage)(mixed))

    def predict(self, states: Tensor, stage: int) -> Tensor:
        return self.before_output(states)

    @staticmethod
    def untrained(target: Target, common_tokens: Tensor) -> tuple[Config, Tensors]:
        width, count = target.hidden_size, MlpSpeculator.trained_depth
        config = {
            "model_type": "mlp_speculator",
            "architectures": ["MLPSpeculatorPreTrainedModel"],
            "vocab_size": target.vocab_size,
            "emb_dim": width,
            "inner_dim": width,
            "n_predict": count,
            "top_k_tokens_per_head": [4] * count,
            "n_candidates": 5,
            "tie_weights": True,
            "scale_input": False,
        }
        tensors = {"emb.0.weight": target.embedding, "head.0.weight": target.output}
        tensors |= {"ln.0.weight": torch.ones(width), "ln.0.bias": torch.zeros(width)}
        return config, tensors | {f"proj.{stage}.weight": random_weight(width, width) for stage in range(2)}

    def start_training(self, target: Target, aux_sizes: Tensor, final_sizes: Tensor) -> None:
        super().start_training(target, aux_sizes, final_sizes)
        width = self.state_width
        self.after_embedding, self.before_output = (linear_of(random_weight(width, width)) for _ in range(2))
        nn.ModuleList([self.after_embedding, self.before_output]).requires_grad_()
        scale_weight(self.projections[0], 1 / aux_sizes)
        scale_weight(self.after_embedding, 1 / (self.token_share * target.embedding.float().std()))
        scale_weight(self.before_output, aux_sizes[:, None])

    def trained(self) -> Tensors:
        tensors = super().trained()
        table, into, out_of = (part.weight for part in (self.embeddings[0], self.after_embedding, self.before_output))
        assert isinstance(table, Tensor) and isinstance(into, Tensor) and isinstance(out_of, Tensor)
        output = tensors["head.0.weight"] @ out_of  # vLLM wants one for each stage, even when they are tied
        return tensors | {"emb.0.weight": table @ into.T} | {f"head.{i}.weight": output for i in range(self.num_stages)}
