"""What each path does with a body."""

from collections.abc import Callable

from tokenizers import Tokenizer

from outrider.cluster.api.bodies import DetokenizeBody, TokenizeBody
from outrider.cluster.api.chat import ChatExchange
from outrider.cluster.api.completions import CompletionExchange
from outrider.cluster.api.errors import ApiError, Json
from outrider.cluster.api.exchange import Exchange, check_model
from outrider.cluster.chat import Chat
from outrider.cluster.client.handle import Handle
from outrider.sampling_params import SamplingParams

CHAT_PATH, COMPLETIONS_PATH = "/v1/chat/completions", "/v1/completions"

# Each takes the body, and values for the fields of `SamplingParams` that it leaves unset.
EXCHANGES: dict[str, Callable[[Handle, Json, Json], Exchange]] = {
    CHAT_PATH: ChatExchange,
    COMPLETIONS_PATH: CompletionExchange,
}


def tokenize(handle: Handle, fields: Json) -> Json:
    body, preparer = TokenizeBody.model_validate(fields), handle.preparer
    check_model(handle, body)
    chat = body.fields_of(Chat)
    if (body.prompt is None) == (not chat):
        raise ApiError.invalid("give either prompt or messages")
    if body.prompt is None:
        conversation = Chat(**chat)
        text = preparer.renderer.render(conversation, SamplingParams()).text
        tokens = preparer.renderer.without_forged_tokens(conversation, preparer.tokenize(text, False))
        if body.add_special_tokens:
            tokens = _with_special_tokens(preparer.tokenizer, tokens)
    else:
        tokens = preparer.tokenize(body.prompt, body.add_special_tokens is not False)
    return {
        "count": len(tokens),
        "max_model_len": handle.info.card.max_model_len,
        "tokens": tokens,
        "token_strs": list(map(preparer.tokenizer.id_to_token, tokens)) if body.return_token_strs else None,
    }


def _with_special_tokens(tokenizer: Tokenizer, tokens: list[int]) -> list[int]:
    """Puts around them what the tokenizer puts around any text."""
    sample = tokenizer.encode("a")
    inside = [place for place, sequence in enumerate(sample.sequence_ids) if sequence is not None]
    return sample.ids[: inside[0]] + tokens + sample.ids[inside[-1] + 1 :]


def detokenize(handle: Handle, fields: Json) -> Json:
    body = DetokenizeBody.model_validate(fields)
    check_model(handle, body)
    handle.preparer.check_token_ids("tokens", body.tokens)
    # The batch form releases the GIL.
    return {"prompt": handle.preparer.tokenizer.decode_batch([body.tokens], skip_special_tokens=False)[0]}
