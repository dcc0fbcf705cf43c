"""What a model's config says about its architecture. Families name these things differently, and only here."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from outrider.errors import ConfigError

ATTENTION_LAYERS = {"full_attention", "sliding_attention"}
RECURRENT_LAYERS = {"linear_attention", "conv", "hybrid"}
_RECURRENT_KEYS = ("state_size", "mamba_d_state")
_EXPERT_KEYS = ("num_local_experts", "num_experts", "n_routed_experts")
_FALLBACK_CONTEXT = 2048
_RECURRENT_CONTEXT = 1 << 17  # a model without attention has no limit of its own


class ModelTraits:
    def __init__(self, config: Any) -> None:
        """`config` is the whole model's, with any vision tower."""
        self._model_type, self._text = config.model_type, config.get_text_config()
        self.layer_types = set(getattr(self._text, "layer_types", None) or ())
        has_state = any(hasattr(self._text, key) for key in _RECURRENT_KEYS)
        self.is_recurrent = has_state or bool(self.layer_types & RECURRENT_LAYERS)
        self.has_experts = any(getattr(self._text, key, 0) for key in _EXPERT_KEYS)
        self._rope = getattr(self._text, "rope_parameters", None) or {}
        self.is_longrope = self._rope.get("rope_type") == "longrope"

    def check_layer_types(self, known: set[str]) -> None:
        if others := self.layer_types - known:
            raise ConfigError(f"it has {' and '.join(sorted(others))} layers")

    @property
    def sliding_window(self) -> int | None:
        """Of any layer, to refuse a model before its weights are read. The attention masks decide the real ones."""
        slides = not self.layer_types or "sliding_attention" in self.layer_types
        is_known = hasattr(type(self._text), "sliding_window")  # otherwise transformers ignores the key
        return self._text.sliding_window if slides and is_known else None

    @property
    def logit_scale(self) -> float:
        if self._text.model_type == "hyperclovax":
            return self._text.logits_scaling
        if self._text.model_type.startswith("cohere"):
            return self._text.logit_scale or 1.0
        return getattr(self._text, "lm_head_multiplier", 1.0) / getattr(self._text, "logits_scaling", 1.0)

    @property
    def logit_softcap(self) -> float | None:
        """With its vision tower, Gemma 3 ignores the cap of its text model."""
        return None if self._model_type == "gemma3" else getattr(self._text, "final_logit_softcapping", None)

    @property
    def default_context(self) -> int:
        """LongRoPE changes the angles of all positions once a text is long. We fix one set, by default the short."""
        return self._rope["original_max_position_embeddings"] if self.is_longrope else self._stated_context

    @property
    def longest_context(self) -> int:
        """A config with RoPE scaling may still state the length from before the scaling."""
        rope, stated = self._rope, self._stated_context
        if rope.get("rope_type") not in ("yarn", "linear"):
            return stated
        return max(stated, int(rope.get("original_max_position_embeddings", stated) * (rope.get("factor") or 1)))

    @property
    def _stated_context(self) -> int:
        fallback = _RECURRENT_CONTEXT if self.layer_types == {"linear_attention"} else _FALLBACK_CONTEXT
        return getattr(self._text, "max_position_embeddings", None) or fallback


def scale_and_cap(
    logits: Tensor, scale: float, softcap: float | None, tanh: Callable[[Tensor], Tensor] = torch.tanh
) -> Tensor:
    """May overwrite `logits`."""
    if scale != 1:
        logits *= scale
    return tanh(logits / softcap) * softcap if softcap else logits
