"""Speculative decoding on Ray that never changes a reply."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from outrider.chat import Chat as Chat
    from outrider.config import Config as Config
    from outrider.errors import ConfigError as ConfigError
    from outrider.errors import InvalidReplyError as InvalidReplyError
    from outrider.errors import InvalidRequestError as InvalidRequestError
    from outrider.errors import OutriderError as OutriderError
    from outrider.errors import OverloadedError as OverloadedError
    from outrider.errors import ServiceError as ServiceError
    from outrider.llm import LLM as LLM
    from outrider.llm import connect as connect
    from outrider.outputs import CompletionOutput as CompletionOutput
    from outrider.outputs import RequestOutput as RequestOutput
    from outrider.sampling_params import SamplingParams as SamplingParams
    from outrider.structured_outputs import StructuredOutputsParams as StructuredOutputsParams

# Loaded on first use, so that an actor or `outrider --help` pays only for what it needs.
_EXPORTS = {
    "chat": ["Chat"],
    "config": ["Config"],
    "llm": ["LLM", "connect"],
    "errors": [
        "ConfigError",
        "InvalidReplyError",
        "InvalidRequestError",
        "OutriderError",
        "OverloadedError",
        "ServiceError",
    ],
    "outputs": ["CompletionOutput", "RequestOutput"],
    "sampling_params": ["SamplingParams"],
    "structured_outputs": ["StructuredOutputsParams"],
}
__all__ = [name for names in _EXPORTS.values() for name in names]


def __getattr__(name: str) -> object:
    for module, names in _EXPORTS.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
