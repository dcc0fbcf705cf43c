"""One chat template: rendering it, and finding out by trial what it can show."""

import hashlib
import json
import re
from datetime import datetime
from functools import cache, cached_property
from typing import Any

from outrider.chat.control_tokens import Escaper
from outrider.chat.described_tools import with_calls_as_text, with_results_as_text, with_tools_described
from outrider.chat.formats import FORMATS, HERMES, CallFormat
from outrider.chat.instructions import with_instructions_merged
from outrider.chat.request import Chat, JsonObject
from outrider.errors import InvalidRequestError
from outrider.text.reasoning import THINK_END, THINK_START

_RESERVED_VARIABLES = {
    "add_generation_prompt",
    "chat_template",
    "continue_final_message",
    "conversation",
    "conversations",
    "messages",
    "pinned_clock",
    "return_assistant_tokens_mask",
    "tokenize",
    "tools",
}

# A model writes these in its own turn, and templates look for them there.
_REPLY_MARKER = re.compile(f"({THINK_START}|{THINK_END}|</?tool_call>)")

# Pins the date that a template reads through `strftime_now`.
# transformers lets only plain data into a template, so a macro shadows its function. The last newline is trimmed.
_PINNED_CLOCK = (
    "{% macro strftime_now(format) %}{% set date = namespace(text=format) %}"
    "{% for code, value in pinned_clock %}{% set date.text = date.text.replace(code, value) %}{% endfor %}"
    "{{ date.text }}{% endmacro %}\n"
)
_CODES = [f"%{letter}" for letter in "aAbBcCdDeFfgGhHIjklmMpPrRSTuUVwWxXyYzZ"] + [f"%-{letter}" for letter in "dHIjmMS"]

_TRIAL_SYSTEM = {"role": "system", "content": "trial_system"}
_TRIAL_ANSWER = {"role": "assistant", "content": "trial_answer"}
_TRIAL_QUESTION = {"role": "user", "content": "trial_question"}
_TRIAL_PARAMETERS = {"type": "object", "properties": {"x": {"type": "string", "description": "X."}}, "required": ["x"]}
_TRIAL_FUNCTION = {"name": "trial_tool", "description": "A tool.", "parameters": _TRIAL_PARAMETERS}
_TRIAL_TOOL = {"type": "function", "function": _TRIAL_FUNCTION}


class ChatTemplate:
    def __init__(self, source: str, special_tokens: dict[str, str]) -> None:
        self.source = source
        self._special_tokens = special_tokens
        self._shows_later = cache(self._try_later)

    def prompt_of(self, chat: Chat, escaper: Escaper | None = None) -> str:
        """Tools, calls and results that the template would drop are written into the messages as text."""
        variables = chat.chat_template_kwargs or {}
        if reserved := variables.keys() & (_RESERVED_VARIABLES | self._special_tokens.keys()):
            raise InvalidRequestError(f"chat_template_kwargs cannot set {', '.join(sorted(reserved))}")
        messages = with_instructions_merged(chat.messages, self._names("developer"), self._shows_later)
        tools = chat.tools
        # A prompt must not teach a format in which the reply's calls could not be read.
        is_unsupported = bool(tools) and self._has_unsupported_format
        writes_calls = self._shows_calls and not is_unsupported
        if writes_calls:
            messages = list(map(self._as_templates_expect, messages))
        if escaper:
            messages = [_escaped(message, escaper) for message in messages]
            tools, variables = escaper.escape([tools, variables])
        if chat.current_date:
            variables = variables | _clock_variables(chat.current_date)
        if not writes_calls:
            messages = list(map(with_calls_as_text, messages))
        if is_unsupported or not self._shows_results:
            messages = with_results_as_text(messages)
        if tools and (is_unsupported or not self._shows_tools):
            may_call = chat.tool_choice != "none"
            messages, tools = with_tools_described(messages, tools, self._default_system(variables), may_call), None
        return self._render(
            messages,
            tools=tools or None,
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

    def delimits_with(self, token: str) -> bool:
        """Whether this added token marks a turn, a call or a result. Such tokens are not always flagged special."""
        if token in (THINK_START, THINK_END) or not token.startswith(("<", "[")):
            return False
        return token in self._delimiters or (token.startswith(("<|", "<\uff5c")) and token in self.source)

    @cached_property
    def _delimiters(self) -> str:
        turns = [_TRIAL_QUESTION, _TRIAL_ANSWER, _TRIAL_QUESTION]
        trials = self._trial(turns), self._trial([_TRIAL_SYSTEM, *turns]), self._one_call
        return "".join(trials) + "<tool_call></tool_call><tool_response></tool_response>"

    @cached_property
    def _one_call(self) -> str:
        return self._trial_with_calls(1)

    @cached_property
    def _shows_tools(self) -> bool:
        return "trial_tool" in self._trial([_TRIAL_QUESTION], tools=[_TRIAL_TOOL])

    @cached_property
    def _shows_calls(self) -> bool:
        return "trial_call_0" in self._one_call

    @cached_property
    def _shows_results(self) -> bool:
        """Not if it only prints whatever role it gets, as templates from before tools do."""
        return "trial_result_0" in self._one_call and (self._shows_tools or self._shows_calls or self._names("tool"))

    @cached_property
    def _takes_any_call_id(self) -> bool:
        return bool(self._trial_with_calls(1, "call_trial_id_"))

    @cached_property
    def _own_format(self) -> CallFormat | None:
        """None unless the template shows calls in a format that we read."""
        # Mistral writes an id into histories, but not into replies.
        shown = re.sub(r"\[CALL_ID\]\w+", "", _without_blanks(self._one_call))
        prefixes = {_without_blanks(each.openings[0] + each.prefix("trial_call_0")): each for each in FORMATS}
        return next((format_ for prefix, format_ in prefixes.items() if prefix in shown), None)

    @cached_property
    def _has_unsupported_format(self) -> bool:
        """A template that shows no calls may give its model's format away by its tokens, as LFM2's does."""
        has_tool_tokens = re.search("<[|\uff5c]tool", self.source) and HERMES.marker not in self.source
        return not self._own_format and bool(self._shows_calls or has_tool_tokens)

    def _names(self, role: str) -> bool:
        return f"'{role}'" in self.source or f'"{role}"' in self.source

    def _try_later(self, role: str, follows_a_turn: bool) -> bool:
        before = [_TRIAL_QUESTION, _TRIAL_ANSWER] if follows_a_turn else [_TRIAL_SYSTEM]
        shown = self._trial([*before, {"role": role, "content": "trial_later"}, _TRIAL_QUESTION])
        return "trial_later" in shown and before[0]["content"] in shown

    def _default_system(self, variables: JsonObject) -> str | None:
        """What the template says without a system message. None if it cannot show one, or would alter this one."""
        before, found, after = self._trial([_TRIAL_SYSTEM, _TRIAL_QUESTION], **variables).partition("trial_system")
        if not found:
            return None
        without = self._trial([_TRIAL_QUESTION], **variables)
        if not (without.startswith(before) and without[len(before) :].endswith(after)):
            return ""
        default = without.removeprefix(before).removesuffix(after)
        with_default = self._trial([_TRIAL_SYSTEM | {"content": default}, _TRIAL_QUESTION], **variables)
        return default if not default or with_default == without else None

    def _trial_with_calls(self, num_calls: int, id_prefix: str = "trialid") -> str:
        ids = [f"{id_prefix}{index:02}" for index in range(num_calls)]
        calls = [
            {"id": id_, "type": "function", "function": {"name": f"trial_call_{index}", "arguments": {"x": "y"}}}
            for index, id_ in enumerate(ids)
        ]
        results = [
            {"role": "tool", "content": f"trial_result_{index}", "tool_call_id": id_} for index, id_ in enumerate(ids)
        ]
        turn = {"role": "assistant", "content": "", "tool_calls": calls}
        return self._trial([_TRIAL_QUESTION, turn, *results], tools=[_TRIAL_TOOL])

    def _trial(self, messages: list[JsonObject], /, **variables: Any) -> str:
        try:
            return self._render(messages, add_generation_prompt=True, **variables)
        except InvalidRequestError:
            return ""

    def _render(self, messages: list[JsonObject], /, **variables: Any) -> str:
        # Imported here because it takes most of a second. It does not load torch.
        from transformers.utils.chat_template_utils import render_jinja_template

        source = _PINNED_CLOCK + self.source if "pinned_clock" in variables else self.source
        try:
            prompts, _ = render_jinja_template([messages], chat_template=source, **self._special_tokens, **variables)
        except Exception as error:  # a template is a program, and may fail in any way
            raise InvalidRequestError(f"the chat template failed on this conversation: {error}") from error
        return prompts[0]

    def _as_templates_expect(self, message: JsonObject) -> JsonObject:
        if "tool_calls" in message:
            calls = [self._with_fitting_id(_with_parsed_arguments(call), "id") for call in message["tool_calls"]]
            return message | {"tool_calls": calls}
        return self._with_fitting_id(message, "tool_call_id")

    def _with_fitting_id(self, holder: JsonObject, key: str) -> JsonObject:
        """Some of Mistral's templates insist on nine letters or digits, which another server's ids are not."""
        if key not in holder or self._takes_any_call_id or re.fullmatch("[A-Za-z0-9]{9}", holder[key]):
            return holder
        return holder | {key: hashlib.blake2b(ascii(holder[key]).encode()).hexdigest()[:9]}


def _clock_variables(now: datetime) -> JsonObject:
    return {"pinned_clock": [("%%", "\0"), *((code, now.strftime(code)) for code in _CODES), ("\0", "%")]}


def _escaped(message: JsonObject, escaper: Escaper) -> JsonObject:
    if message["role"] != "assistant":
        return escaper.escape(message)
    pieces = _REPLY_MARKER.split(message["content"])
    pieces[::2] = map(escaper.escape, pieces[::2])
    return escaper.escape(message) | {"content": "".join(pieces)}


def _with_parsed_arguments(call: JsonObject) -> JsonObject:
    return call | {"function": call["function"] | {"arguments": json.loads(call["function"]["arguments"])}}


def _without_blanks(text: str) -> str:
    return "".join(text.split())
