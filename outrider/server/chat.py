"""`/v1/chat/completions`."""

from outrider.chat import Chat
from outrider.client.handle import Handle
from outrider.outputs import CompletionOutput, Delta, RequestOutput, ToolCall, ToolCallDelta
from outrider.sampling_params import ALL_LOGPROBS
from outrider.server.bodies import ChatBody
from outrider.server.errors import Json
from outrider.server.handler import RequestHandler, parse_body
from outrider.server.logprobs import chat_logprobs, prompt_logprobs


class ChatHandler(RequestHandler):
    id_prefix, reply_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, handle: Handle, fields: Json, defaults: Json) -> None:
        body = parse_body(ChatBody, handle, fields)
        limit = {"max_tokens": handle.info.model_info.default_sampling.get("max_tokens")}  # or else the context's end
        params = handle.input_processor.default_params(**limit | defaults | body.sampling())
        super().__init__(handle, body, [Chat(**body.fields_of(Chat))], params)

    def _whole_choice(self, index: int, output: RequestOutput, sample: CompletionOutput) -> Json:
        content = sample.text or (None if sample.tool_calls else "")
        message: Json = {"role": "assistant", "content": content, "refusal": None, **_reasoning(sample)}
        if sample.tool_calls:
            message["tool_calls"] = list(map(_call, sample.tool_calls))
        return self._choice(index, sample) | {"message": message}

    def _chunk_choice(self, index: int, output: RequestOutput, delta: Delta, is_first: bool) -> Json:
        message: Json = {"role": "assistant", **_reasoning(delta)} if is_first else _reasoning(delta)
        if delta.text or (is_first and not delta.tool_calls):
            message["content"] = delta.text
        if delta.tool_calls:
            message["tool_calls"] = list(map(_call_piece, delta.tool_calls))
        return self._choice(index, delta) | {"delta": message}

    def _choice(self, index: int, part: CompletionOutput | Delta) -> Json:
        choice = super()._choice(index, part)
        if part.finish_reason == "stop" and self.outputs[0].outputs[index].tool_calls:
            choice["finish_reason"] = "tool_calls"
        if part.logprobs is not None:
            pieces = self._handle.input_processor.vocabulary.pieces
            num_top = len(pieces) if self._params.logprobs == ALL_LOGPROBS else self._params.logprobs or 0
            choice["logprobs"] = chat_logprobs(part.token_ids, part.logprobs, num_top, pieces)
        return choice

    def _extras(self) -> Json:
        output, extras = self.outputs[0], Json()
        if self.body.return_token_ids:
            extras["prompt_token_ids"] = output.prompt_token_ids
        if output.prompt_logprobs:
            extras["prompt_logprobs"] = prompt_logprobs(output.prompt_logprobs)
        return extras


def _reasoning(part: CompletionOutput | Delta) -> Json:
    """Clients are split between the two names."""
    return {"reasoning": part.reasoning, "reasoning_content": part.reasoning} if part.reasoning else {}


def _call(call: ToolCall | ToolCallDelta) -> Json:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


def _call_piece(piece: ToolCallDelta) -> Json:
    return {"index": piece.index} | (_call(piece) if piece.id else {"function": {"arguments": piece.arguments}})
