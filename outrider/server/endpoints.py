"""What each path does with a body."""

from collections.abc import Callable

from tokenizers import Tokenizer

from outrider.chat import Chat
from outrider.client.handle import Handle
from outrider.sampling_params import SamplingParams
from outrider.server.bodies import DetokenizeBody, TokenizeBody
from outrider.server.chat import ChatHandler
from outrider.server.completions import CompletionHandler
from outrider.server.errors import ApiError, Json
from outrider.server.handler import RequestHandler, parse_body

CHAT_PATH, COMPLETIONS_PATH = "/v1/chat/completions", "/v1/completions"

# Each takes the body, and values for the fields of `SamplingParams` that it leaves unset.
HANDLERS: dict[str, Callable[[Handle, Json, Json], RequestHandler]] = {
    CHAT_PATH: ChatHandler,
    COMPLETIONS_PATH: CompletionHandler,
}


def tokenize(handle: Handle, fields: Json) -> Json:
    body, input_processor = parse_body(TokenizeBody, handle, fields), handle.input_processor
    chat = body.fields_of(Chat)
    if (body.prompt is None) == (not chat):
        raise ApiError.invalid("give either prompt or messages")
    if body.prompt is None:
        conversation = Chat(**chat)
        text = input_processor.renderer.render(conversation, SamplingParams()).text
        tokens = input_processor.renderer.without_forged_tokens(conversation, input_processor.tokenize(text, False))
        if body.add_special_tokens:
            tokens = _with_special_tokens(input_processor.tokenizer, tokens)
    else:
        tokens = input_processor.tokenize(body.prompt, body.add_special_tokens is not False)
    return {
        "count": len(tokens),
        "max_model_len": handle.info.model_info.max_model_len,
        "tokens": tokens,
        "token_strs": list(map(input_processor.tokenizer.id_to_token, tokens)) if body.return_token_strs else None,
    }


def _with_special_tokens(tokenizer: Tokenizer, tokens: list[int]) -> list[int]:
    """Adds the special tokens, such as BOS, that the tokenizer puts around any text."""
    sample = tokenizer.encode("a")
    inside = [index for index, sequence in enumerate(sample.sequence_ids) if sequence is not None]
    return sample.ids[: inside[0]] + tokens + sample.ids[inside[-1] + 1 :]


def detokenize(handle: Handle, fields: Json) -> Json:
    body = parse_body(DetokenizeBody, handle, fields)
    handle.input_processor.check_token_ids("tokens", body.tokens)
    # The batch form releases the GIL.
    return {"prompt": handle.input_processor.tokenizer.decode_batch([body.tokens], skip_special_tokens=False)[0]}
