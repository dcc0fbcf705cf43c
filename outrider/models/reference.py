"""What a model computes as transformers loaded it, taken before any module is swapped or sharded.

Short texts cannot show a window, so each layer's mask is asked what it would let the last positions see.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import eager_mask

from outrider.errors import ConfigError
from outrider.models.attention import attention
from outrider.models.traits import ModelTraits, scale_and_cap
from outrider.models.widening import Widening

_IMPLEMENTATION = "outrider_reference"
_FOLLOWED_OPTIONS = {"scaling", "softcap", "position_ids"}  # by every runner
# These do not change the result. Only the mask decides a window.
_HARMLESS_OPTIONS = {"sliding_window", "use_cache", "cache_position", "logits_to_keep", "return_dict"}
_HARMLESS_OPTIONS |= {"output_attentions", "output_hidden_states", "output_router_logits"}
_DEFAULTS = {"dropout": 0, "is_causal": True}
_OPTION_NAMES = {"s_aux": "sinks"}
_LM_HEAD_ROWS = 1024  # enough of the vocabulary to check what is done to the logits

# The furthest that logits may be from the reference, as a share of their spread, by the number formats in use.
_TOLERANCES = {"float32": 0.001, "float16": 0.02, "bfloat16": 0.1, "int8": 0.25, "mxint8": 0.25, "mxfp6": 0.4}
DRAFTING = "drafting"  # in place of a precision: a drafter cannot change a reply, so a device may round it far more
_TOLERANCES[DRAFTING] = 0.5


@dataclass(frozen=True)
class Reference:
    logits: np.ndarray  # float32 [tokens of all texts, vocabulary]
    windows: list[int | None]  # for each call of attention


def _mask_with_rule(*, mask_function: Callable[..., Tensor], **arguments: Any) -> Tensor | None:
    mask: Any = eager_mask(mask_function=mask_function, **arguments)
    if mask is not None:
        mask.outrider_rule = mask_function
    return mask


AttentionInterface.register(_IMPLEMENTATION, attention)
AttentionMaskInterface.register(_IMPLEMENTATION, _mask_with_rule)


@torch.no_grad()
def take_reference(model: Any, texts: list[list[int]], context: int) -> Reference:
    """One pass in float32, with the model's own masks and eager attention. Refuses what no runner would reproduce."""
    config, decoder = model.config.get_text_config(), model.get_decoder()
    traits = ModelTraits(model.config)
    windows: list[int | None] = []
    hidden: list[Tensor] = []

    def attend(module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Any, options: Any) -> Tensor:
        _check_options(options)
        if value.shape != key.shape:
            raise ConfigError("its attention has keys and values of different sizes")
        windows.append(_window_of(mask, context))
        family: Any = inspect.getmodule(type(module))
        return family.eager_attention_forward(module, query, key, value, mask, **options)[0]

    def enter_decoder(_decoder: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        # A vision wrapper's masks also cover its images, and know only this text's length. Runners skip the wrapper.
        if isinstance(kwargs.get("attention_mask"), dict):
            kwargs["attention_mask"] = None
        return args, kwargs | {"outrider_attend": attend}

    with (
        decoder.register_forward_pre_hook(enter_decoder, with_kwargs=True),
        decoder.register_forward_hook(lambda _, _args, outputs: hidden.append(outputs[0])),
        Widening(),
    ):
        config._attn_implementation = _IMPLEMENTATION
        logits = model(**_inputs(traits, texts, context), use_cache=False).logits
        config._attn_implementation = "eager"
        if not hidden or not (windows or traits.is_recurrent):
            raise ConfigError("it does not use transformers' attention interface")
        _check_lm_head(model, traits, hidden[-1], logits)
    return Reference(logits[:, : len(texts[0])].flatten(0, 1).numpy(), windows)


def find_difference(
    logits: np.ndarray, expected: np.ndarray, precision: str, source: str = "the reference"
) -> str | None:
    """`precision` is number formats joined by "+". A median, since rounding may send a token to another expert."""
    if not (np.isfinite(logits).all() and np.isfinite(expected).all()):
        return "its logits are not finite"
    distance = np.quantile((logits - expected).std(axis=1) / expected.std(axis=1), 0.5, method="lower")
    tolerance = max(_TOLERANCES[part] for part in precision.split("+"))
    if distance > tolerance:
        return f"its logits differ from {source} by {distance:.1%}, where {precision} allows {tolerance:.1%}"
    return None


def _inputs(traits: ModelTraits, texts: list[list[int]], context: int) -> dict[str, Tensor]:
    if not traits.is_longrope:
        return {"input_ids": torch.tensor(texts)}
    # LongRoPE chooses its angles by the last position, so one more token goes at the end of the context.
    tokens = torch.tensor([[*text, 0] for text in texts])
    positions = torch.tensor([[*range(len(text)), context - 1] for text in texts])
    return {"input_ids": tokens, "position_ids": positions, "attention_mask": torch.ones_like(tokens)}


def _check_options(options: dict[str, Any]) -> None:
    for name, value in options.items():
        is_default = value is None or (name in _DEFAULTS and value == _DEFAULTS[name])
        if name not in _FOLLOWED_OPTIONS | _HARMLESS_OPTIONS and not is_default:
            raise ConfigError(f"its attention uses {_OPTION_NAMES.get(name, name)}, which Outrider lacks")


def _window_of(mask: Any, context: int) -> int | None:
    """None if a token sees all earlier ones, to the end of the context."""
    if isinstance(mask, Tensor) and mask._base is not None and mask.is_set_to(mask._base):
        mask = mask._base  # a slice of all of it, as in Gemma 4's layers that share keys
    if rule := getattr(mask, "outrider_rule", None):
        first = torch.tensor(0)
        queries, keys = torch.tensor([[0], [context // 2], [max(0, context - 2)], [context - 1]]), torch.arange(context)
        visible = rule(first, first, queries, keys).expand(len(queries), context)
        window = int(visible[-1].sum())
        if torch.equal(visible, (keys <= queries) & (keys > queries - window)):
            return window if window < context else None
    raise ConfigError("its attention mask is neither causal nor a sliding window")


def _check_lm_head(model: Any, traits: ModelTraits, hidden: Tensor, logits: Tensor) -> None:
    """In float32 whatever the runner's precision, whose noise could hide a scale that is near 1."""
    lm_head = model.get_output_embeddings()
    if isinstance(lm_head, nn.Linear) and lm_head.in_features == hidden.shape[-1]:
        bias = None if lm_head.bias is None else lm_head.bias[:_LM_HEAD_ROWS]
        ours = nn.functional.linear(hidden, lm_head.weight[:_LM_HEAD_ROWS], bias)
        ours = scale_and_cap(ours, traits.logit_scale, traits.logit_softcap)
        expected = logits[..., :_LM_HEAD_ROWS].flatten(0, 1).numpy()
        if not np.isfinite(expected).all():
            raise ConfigError("its logits are not finite")
        if not find_difference(ours.flatten(0, 1).numpy(), expected, "float32"):
            return
    raise ConfigError("its logits are not one linear layer's output, with a scale and a soft cap that Outrider knows")
