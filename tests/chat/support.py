"""Small templates in each family's style, tools to go with them, and ways to drive a reader."""

import json
from collections.abc import Iterable

from tokenizers import Tokenizer, models

from outrider.chat import Chat, ChatRenderer, RenderedChat, ReplyReader
from outrider.model_info import ModelInfo
from outrider.outputs import Delta
from outrider.sampling_params import SamplingParams


def template_with(calls: str) -> str:
    return (
        "{{ bos_token }}{% if tools %}TOOLS {{ tools | tojson }}\n{% endif %}"
        "{% for m in messages %}<|turn|>{{ m.role }}:"
        "{% if m.reasoning_content %}({{ m.reasoning_content }}){% endif %}{{ m.content }}"
        "{% if m.tool_calls is defined %}" + calls + "{% endif %}<|end|>{% endfor %}"
        "{% if add_generation_prompt %}<|turn|>assistant:{{ prefill }}{% endif %}"
    )


PLAIN = (
    "{% if messages[0].role != 'system' %}system: Be kind.|{% endif %}"
    "{% for m in messages %}{{ m.role + ': ' + m.content }}|{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)
TEMPLATES = {
    "hermes": template_with(
        "{% for c in m.tool_calls %}<tool_call>\n{{ c.function | tojson }}\n</tool_call>{% endfor %}"
    ),
    "llama": template_with(
        "{% if m.tool_calls | length > 1 %}{{ raise_exception('one call at a time') }}{% endif %}"
        "{% set f = m.tool_calls[0].function %}{{ {'name': f.name, 'parameters': f.arguments} | tojson }}"
    ),
    "mistral_list": template_with(
        "{% for c in m.tool_calls if c.id | length != 9 or not c.id.isalnum() %}{{ raise_exception('bad id') }}"
        "{% endfor %}[TOOL_CALLS] {{ m.tool_calls | map(attribute='function') | list | tojson }}"
    ),
    "mistral_args": template_with(
        "{% for c in m.tool_calls %}[TOOL_CALLS]{{ c.function.name }}[CALL_ID]{{ c.id }}"
        "[ARGS]{{ c.function.arguments | tojson }}{% endfor %}"
    ),
    "plain": PLAIN,
}
SPECIAL_TOKENS = ["<s>", "<|turn|>", "<|end|>", "<|python_tag|>", "[TOOL_CALLS]", "[ARGS]"]

SCHEMAS = {
    "weather": {
        "type": "object",
        "properties": {"city": {"type": "string"}},
        "required": ["city"],
        "additionalProperties": False,
    },
    "weather_in": {
        "type": "object",
        "properties": {"days": {"type": "array", "items": {"$ref": "#/$defs/day"}}},
        "required": ["days"],
        "$defs": {"day": {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}},
    },
}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": schema}} for name, schema in SCHEMAS.items()]
QUESTION = {"role": "user", "content": "Rain?"}


def written(family: str, *calls: tuple[str, object]) -> str:
    """Calls as each family writes them, spelled out apart from the package's own descriptions."""
    if family == "mistral_args":
        return "".join(f"[TOOL_CALLS]{name}[ARGS]{json.dumps(arguments)}" for name, arguments in calls)
    key = "parameters" if family == "llama" else "arguments"
    objects = [json.dumps({"name": name, key: arguments}) for name, arguments in calls]
    if family == "llama":
        return "; ".join(objects)
    if family == "mistral_list":
        return f"[TOOL_CALLS][{', '.join(objects)}]"
    return "\n".join(f"<tool_call>\n{text}\n</tool_call>" for text in objects)


def tokenizer_with(special_tokens: Iterable[str]) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.add_special_tokens(list(special_tokens))
    return tokenizer


def renderer_for(template: str | dict[str, str], special_tokens: Iterable[str] = SPECIAL_TOKENS) -> ChatRenderer:
    templates = {"default": template} if isinstance(template, str) else template
    tokenizer_json = tokenizer_with(special_tokens).to_str()
    return ChatRenderer(ModelInfo(tokenizer_json, {"bos_token": "<s>"}, templates, 16, 1024, (2,), {}))


def render(family: str, params: SamplingParams | None = None, *, thinks: bool = False, **fields) -> RenderedChat:
    renderer = renderer_for(TEMPLATES[family], [*SPECIAL_TOKENS, *(["<think>", "</think>"] if thinks else [])])
    return renderer.render(Chat(**{"messages": [QUESTION]} | fields), params or SamplingParams())


def read(rendered: RenderedChat, pieces: Iterable[str]) -> tuple[str, str, list[tuple[str, str]]]:
    """The reasoning, text and (name, arguments) pairs of a reply."""
    reader = ReplyReader(rendered.syntax)
    *first, last = [*pieces] or [""]
    deltas = [reader.read(Delta(0, piece)) for piece in first] + [reader.read(Delta(0, last, finish_reason="length"))]
    calls: list[tuple[str, str]] = []
    for piece in (piece for delta in deltas for piece in delta.tool_calls):
        is_new = piece.index == len(calls)
        assert (piece.id is not None) == (piece.name is not None) == is_new
        name, arguments = (piece.name, "") if is_new else calls.pop()
        assert piece.index == len(calls)
        calls.append((name, arguments + piece.arguments))
    return "".join(delta.reasoning for delta in deltas), "".join(delta.text for delta in deltas), calls
