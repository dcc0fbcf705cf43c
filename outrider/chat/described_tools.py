"""Tools, calls and results written as plain messages, for templates that would drop them."""

import json

from outrider.chat.formats import HERMES
from outrider.chat.instructions import INSTRUCTION_ROLES, paragraphs
from outrider.chat.request import JsonObject

_INSTRUCTIONS = """You can call these tools. Each line gives one, with the JSON Schema of its arguments:
<tools>
{tools}
</tools>

To call a tool, reply in this form, once for each call:
{example}
The result comes back inside <tool_response></tool_response>. If no tool is needed, answer directly."""
# Without this, a model that is barred from the marker misspells it and writes the call all the same.
_NO_CALLS = "Answer in plain text, without calling a tool."


def with_tools_described(
    messages: list[JsonObject], tools: list[JsonObject], default_system: str | None, may_call: bool
) -> list[JsonObject]:
    """`default_system` is what the template says without a system message, or None if it cannot show one."""
    if not may_call and messages[-1]["role"] == "user":
        messages = [*messages[:-1], messages[-1] | {"content": paragraphs(messages[-1]["content"], _NO_CALLS)}]
    first, *rest = messages
    instructions = _INSTRUCTIONS.format(
        tools="\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools),
        example=HERMES.write([("TOOL_NAME", '{"ARGUMENT": VALUE}')]),
    )
    if first["role"] in INSTRUCTION_ROLES:
        return [first | {"content": paragraphs(first["content"], instructions)}, *rest]
    if default_system is None:
        return [first | {"content": paragraphs(instructions, first["content"])}, *rest]
    return [{"role": "system", "content": paragraphs(default_system, instructions)}, *messages]


def with_results_as_text(messages: list[JsonObject]) -> list[JsonObject]:
    turns: list[tuple[JsonObject, list[str]]] = []
    follows_result = False
    for message in messages:
        if is_result := message["role"] == "tool":
            message = {"role": "user", "content": f"<tool_response>\n{message['content']}\n</tool_response>"}
        if follows_result and message["role"] == "user":  # many templates insist that roles alternate
            turns[-1][1].append(message["content"])
        else:
            turns.append((message, [message["content"]]))
        follows_result = is_result
    return [message | {"content": "\n".join(contents)} for message, contents in turns]


def with_calls_as_text(message: JsonObject) -> JsonObject:
    if "tool_calls" in message:
        message = dict(message)
        calls = [(call["function"]["name"], call["function"]["arguments"]) for call in message.pop("tool_calls")]
        message["content"] = paragraphs(message["content"], HERMES.write(calls))
    return message
