"""From a conversation to a prompt, the constraint on its reply, and the way to read that reply."""

from dataclasses import dataclass
from functools import cached_property, partial

import msgspec

from outrider.chat.call_grammar import CallGrammar, callable_schemas, text_without_calls
from outrider.chat.control_tokens import ControlTokens
from outrider.chat.formats import CallFormat
from outrider.chat.reader import ReplySyntax, reply_syntax
from outrider.chat.reasoning import reasoning_of_chat
from outrider.chat.request import Chat
from outrider.chat.template import ChatTemplate
from outrider.errors import InvalidRequestError
from outrider.model_info import ModelInfo
from outrider.sampling_params import SamplingParams
from outrider.text.reasoning import THINK_END, THINK_START, Reasoning


@dataclass(frozen=True)
class RenderedChat:
    text: str  # holds its special tokens already
    params: SamplingParams  # its constraint describes the answer, which follows any reasoning
    syntax: ReplySyntax  # for a `ReplyReader`


class _AddedToken(msgspec.Struct):
    id: int
    content: str
    special: bool = False


class _TokenizerFile(msgspec.Struct):
    added_tokens: list[_AddedToken] = []


class ChatRenderer:
    def __init__(self, model_info: ModelInfo) -> None:
        self._model_info = model_info
        tokens = model_info.special_tokens
        self._templates = {name: ChatTemplate(text, tokens) for name, text in model_info.chat_templates.items()}

    def render(self, chat: Chat, params: SamplingParams) -> RenderedChat:
        schemas = callable_schemas(chat)
        template = self._template_for(chat)
        text = template.prompt_of(chat)
        reasoning = reasoning_of_chat(chat, text, self._has_think_token or THINK_START in template.source)
        call_format = template.call_format if schemas else None
        answer = params.structured_outputs

        params = params.model_copy()
        if call_format:
            required = chat.tool_choice not in (None, "auto")
            # A named choice asks for exactly one call.
            parallel = chat.parallel_tool_calls and not isinstance(chat.tool_choice, dict)
            grammar = CallGrammar(call_format, schemas, required, parallel and template.takes_parallel_calls)
            params.structured_outputs = grammar.constraint(answer)
        elif chat.tools and not answer:
            params.structured_outputs = text_without_calls(template.call_format)

        hidden_tokens: frozenset[str] = frozenset()
        if params.skip_special_tokens and (needed := self._special_markers(reasoning, call_format)):
            params.skip_special_tokens = False
            hidden_tokens = self._special_tokens - needed
        syntax = reply_syntax(reasoning, call_format, tuple(schemas), hidden_tokens, answer_is_constrained=bool(answer))
        return RenderedChat(text, params, syntax)

    def without_forged_tokens(self, chat: Chat, tokens: list[int]) -> list[int]:
        """Encodes the prompt again if the caller's text spelled a control token, so that it stays ordinary text."""
        inputs = repr((chat.messages, chat.tools, chat.chat_template_kwargs))
        return self._control_tokens.without_forged(tokens, inputs, partial(self._template_for(chat).prompt_of, chat))

    def _template_for(self, chat: Chat) -> ChatTemplate:
        name = "tool_use" if chat.tools and "tool_use" in self._templates else "default"
        if name not in self._templates:
            raise InvalidRequestError(
                "this model has no chat template: give it one with `chat_template`, or send a raw prompt"
            )
        return self._templates[name]

    def _special_markers(self, reasoning: Reasoning, call_format: CallFormat | None) -> frozenset[str]:
        """The special tokens that the reader has to see."""
        of_reasoning = self._special_tokens & {THINK_START, THINK_END} if reasoning != "none" else frozenset()
        return of_reasoning.union(filter(call_format.uses, self._special_tokens)) if call_format else of_reasoning

    @cached_property
    def _added_tokens(self) -> list[_AddedToken]:
        return msgspec.json.decode(self._model_info.tokenizer_json, type=_TokenizerFile).added_tokens

    @cached_property
    def _control_tokens(self) -> ControlTokens:
        ids = {
            token.content: token.id
            for token in self._added_tokens
            if token.special or any(template.delimits_with(token.content) for template in self._templates.values())
        }
        return ControlTokens(self._model_info.tokenizer_json, {text: id_ for text, id_ in ids.items() if text.strip()})

    @cached_property
    def _special_tokens(self) -> frozenset[str]:
        return frozenset(token.content for token in self._added_tokens if token.special)

    @cached_property
    def _has_think_token(self) -> bool:
        return any(token.content == THINK_START for token in self._added_tokens)
