"""One chat template: rendering it, and finding out by trial what it can show."""

import json
import re
from functools import cached_property
from typing import Any

from outrider.cluster.chat.described_tools import with_tools_described
from outrider.cluster.chat.formats import FORMATS, HERMES, CallFormat
from outrider.cluster.chat.request import Chat, JsonObject
from outrider.errors import InvalidRequestError

_RESERVED_VARIABLES = frozenset(
    {
        "add_generation_prompt",
        "chat_template",
        "continue_final_message",
        "conversation",
        "conversations",
        "messages",
        "return_assistant_tokens_mask",
        "tokenize",
        "tools",
    }
)

_TRIAL_QUESTION = {"role": "user", "content": "trial_question"}
_TRIAL_TOOL = {
    "type": "function",
    "function": {
        "name": "trial_tool",
        "description": "A tool.",
        "parameters": {
            "type": "object",
            "properties": {"x": {"type": "string", "description": "X."}},
            "required": ["x"],
        },
    },
}


class ChatTemplate:
    def __init__(self, source: str, special_tokens: dict[str, str]) -> None:
        self.source = source
        self._special_tokens = special_tokens

    def prompt_of(self, chat: Chat) -> str:
        variables = chat.chat_template_kwargs or {}
        if reserved := variables.keys() & (_RESERVED_VARIABLES | self._special_tokens.keys()):
            raise InvalidRequestError(f"chat_template_kwargs cannot set {', '.join(sorted(reserved))}")
        messages, tools = chat.messages, chat.tools or None
        uses_tools = tools or any(message["role"] == "tool" or "tool_calls" in message for message in messages)
        if uses_tools and self._own_format is None:
            may_call = chat.tool_choice != "none"
            messages, tools = with_tools_described(messages, tools or [], self._default_system, may_call), None
        return self._render(
            messages,
            tools=tools,
            add_generation_prompt=chat.add_generation_prompt,
            continue_final_message=chat.continue_final_message,
            **variables,
        )

    @property
    def call_format(self) -> CallFormat:
        return self._own_format or HERMES

    @cached_property
    def takes_parallel_calls(self) -> bool:
        """Llama 3's templates refuse two calls in a turn, so such a reply could never be sent back."""
        return self._own_format is None or "trial_call_1" in self._trial_with_calls(2)

    @cached_property
    def _own_format(self) -> CallFormat | None:
        """None unless the template shows tools, results, and calls in a format that we read."""
        shown = _without_blanks(self._trial_with_calls(1))
        shown = re.sub(r"\[CALL_ID\]\w+", "", shown)  # Mistral writes this into histories, but not into replies
        if "trial_tool" not in shown or "trial_result_0" not in shown:
            return None
        heads = {_without_blanks(format_.openings[0] + format_.head("trial_call_0")): format_ for format_ in FORMATS}
        return next((format_ for head, format_ in heads.items() if head in shown), None)

    @cached_property
    def _default_system(self) -> str | None:
        """What the template puts in place of a missing system message, or None if it cannot show one."""
        with_system = self._trial([{"role": "system", "content": "trial_system"}, _TRIAL_QUESTION])
        before, found, after = with_system.partition("trial_system")
        if not found:
            return None
        default = re.fullmatch(f"{re.escape(before)}(.*){re.escape(after)}", self._trial([_TRIAL_QUESTION]), re.DOTALL)
        return default[1] if default else ""

    def _trial_with_calls(self, num_calls: int) -> str:
        ids = [f"trialid{index:02}" for index in range(num_calls)]
        calls = [
            {"id": id_, "type": "function", "function": {"name": f"trial_call_{index}", "arguments": '{"x": "y"}'}}
            for index, id_ in enumerate(ids)
        ]
        results = [
            {"role": "tool", "content": f"trial_result_{index}", "tool_call_id": id_} for index, id_ in enumerate(ids)
        ]
        turn = {"role": "assistant", "content": "", "tool_calls": calls}
        return self._trial([_TRIAL_QUESTION, turn, *results], tools=[_TRIAL_TOOL])

    def _trial(self, messages: list[JsonObject], **variables: Any) -> str:
        try:
            return self._render(messages, add_generation_prompt=True, **variables)
        except InvalidRequestError:
            return ""

    def _render(self, messages: list[JsonObject], /, **variables: Any) -> str:
        # Imported here because it takes most of a second. It does not load torch.
        from transformers.utils.chat_template_utils import render_jinja_template

        conversation = [self._as_templates_expect(message) for message in messages]
        try:
            prompts, _ = render_jinja_template(
                [conversation], chat_template=self.source, **self._special_tokens, **variables
            )
        except Exception as error:  # a template is a program, and may fail in any way
            raise InvalidRequestError(f"the chat template failed on this conversation: {error}") from error
        return prompts[0]

    def _as_templates_expect(self, message: JsonObject) -> JsonObject:
        if message["role"] == "developer" and not re.search("[\"']developer[\"']", self.source):
            return message | {"role": "system"}
        if "tool_calls" in message:
            return message | {"tool_calls": [_with_parsed_arguments(call) for call in message["tool_calls"]]}
        return message


def _with_parsed_arguments(call: JsonObject) -> JsonObject:
    return call | {"function": call["function"] | {"arguments": json.loads(call["function"]["arguments"])}}


def _without_blanks(text: str) -> str:
    return "".join(text.split())
