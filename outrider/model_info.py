"""All that the scheduler and clients know of a model, so that they need neither its files nor torch."""

import msgspec


class ModelInfo(msgspec.Struct, frozen=True):
    tokenizer_json: str
    special_tokens: dict[str, str]  # by template variable, such as "bos_token"
    chat_templates: dict[str, str]  # "default", and for some models "tool_use"
    vocab_size: int  # the width of the logits, which may be padded beyond the tokenizer
    max_model_len: int
    eos_token_ids: tuple[int, ...]
    default_sampling: dict[str, int | float]  # `SamplingParams` fields that generation_config.json sets
