import pytest
from openai.types.chat import ChatCompletionMessage
from pydantic import ValidationError

from outrider.chat import Chat
from tests.chat.support import QUESTION, TOOLS

CALL = {"id": "a", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}


def test_the_openai_clients_messages_can_be_sent_back():
    message = ChatCompletionMessage(role="assistant", tool_calls=[CALL], reasoning="Hm.", annotations=[])
    expected = [{"role": "assistant", "content": "", "reasoning_content": "Hm.", "tool_calls": [CALL]}]
    assert Chat(messages=[message.model_dump()]).messages == Chat(messages=[message]).messages == expected


def test_a_chat_survives_a_round_trip():
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    chat = Chat(
        messages=[{"role": "assistant", "content": parts, "tool_calls": []}], tools=TOOLS, continue_final_message=True
    )
    assert chat.messages == [{"role": "assistant", "content": "a\nb"}]
    assert Chat.model_validate_json(chat.model_dump_json()) == chat


def calling_with(arguments):
    return {"messages": [{"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}]}


def tool_with(**function):
    return {"tools": [{"type": "function", "function": function}]}


@pytest.mark.parametrize("arguments", ['{"city": "Os', "{", "", "[]"])
def test_a_call_that_was_cut_comes_back_without_arguments(arguments):
    assert Chat(**calling_with(arguments)) == Chat(**calling_with("{}"))


def test_a_clients_own_keys_are_ignored():
    def chat(**own):
        call = CALL | own | {"function": CALL["function"] | own}
        messages = [
            {"role": "user", "content": [{"type": "text", "text": "Rain?"} | own]} | own,
            {"role": "assistant", "tool_calls": [call]} | own,
        ]
        return Chat(messages=messages, tools=[tool | own | {"function": tool["function"] | own} for tool in TOOLS])

    assert chat(cache_control={"type": "ephemeral"}, provider_specific_fields={"reasoning": "x"}) == chat()


def test_a_tool_may_return_nothing():
    assert Chat(messages=[{"role": "tool", "content": None}]).messages == [{"role": "tool", "content": ""}]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        *[
            ({"messages": [{"role": "user", "content": [{"type": kind, kind: {}}]}]}, kind)
            for kind in ("image_url", "input_audio", "file")
        ],
        ({"messages": []}, "at least 1"),
        ({"messages": [{"role": "user"}]}, "needs content"),
        ({"messages": [{"role": "user", "content": [{"type": "text"}]}]}, "needs a string"),
        ({"messages": [{"role": "robot", "content": ""}]}, "role"),
        ({"messages": [{"role": "assistant", "audio": {"id": "a"}}]}, "audio"),
        ({"messages": [QUESTION | {"tool_calls": [CALL]}]}, "only an assistant"),
        ({"messages": [{"role": "assistant", "function_call": {"name": "f"}}]}, "function_call"),
        (calling_with({"city": object()}), "not valid JSON"),
        (calling_with([]), "JSON object"),
        (tool_with(name='a"b'), "name"),
        (tool_with(name="f", parameters={"type": "array"}), '"object"'),
        ({"tool_choice": {"type": "function"}}, "named tool_choice"),
        ({"chat_template": "x"}, "chat_template"),
        ({"continue_final_message": True, "add_generation_prompt": True}, "both"),
    ],
)
def test_a_malformed_chat_is_refused_with_its_cause(fields, cause):
    with pytest.raises(ValidationError, match=cause):
        Chat(**{"messages": [QUESTION]} | fields)
