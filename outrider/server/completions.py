"""`/v1/completions`."""

from collections import defaultdict

from tokenizers import Encoding

from outrider.client.handle import Handle
from outrider.outputs import CompletionOutput, Delta, RequestOutput, TokenLogprobs
from outrider.server.bodies import CompletionBody
from outrider.server.errors import ApiError, Json
from outrider.server.handler import MAX_CHOICES, RequestHandler, parse_body
from outrider.server.logprobs import CompletionLogprobs, prompt_logprobs


class CompletionHandler(RequestHandler):
    id_prefix, reply_object, chunk_object = "cmpl", "text_completion", "text_completion"
    body: CompletionBody

    def __init__(self, handle: Handle, fields: Json, defaults: Json) -> None:
        body, processor = parse_body(CompletionBody, handle, fields), handle.input_processor
        params = processor.default_params(**defaults | body.sampling())
        if len(body.prompts) * params.n > MAX_CHOICES:
            raise ApiError.invalid(f"the number of prompts times n is over the limit of {MAX_CHOICES}", "prompt")
        if body.echo and body.stream and params.logprobs is not None and params.n > 1:
            raise ApiError.invalid("echo with logprobs can be streamed only when n is 1", "echo")
        prompts = []
        for prompt in body.prompts:
            text = prompt if isinstance(prompt, str) else None
            tokens = prompt if text is None else processor.tokenize_prompt(text, body.add_special_tokens)
            prompts.append({"prompt": text, "prompt_token_ids": tokens, "cache_salt": body.cache_salt})
        super().__init__(handle, body, prompts, params)
        vocabulary = processor.vocabulary
        skipped = vocabulary.special_ids if params.skip_special_tokens else ()
        self._logprobs = defaultdict[int, CompletionLogprobs](lambda: CompletionLogprobs(vocabulary.pieces, skipped))
        self._encodings: dict[str | None, Encoding] = {}
        if body.echo and params.logprobs is not None:  # token offsets are found here, off the event loop
            texts = [prompt for prompt in body.prompts if isinstance(prompt, str)]
            encodings = processor.tokenizer.encode_batch(texts, add_special_tokens=body.add_special_tokens)
            self._encodings.update(zip(texts, encodings, strict=True))

    def _whole_choice(self, index: int, output: RequestOutput, sample: CompletionOutput) -> Json:
        choice = self._chunk_choice(index, output, sample, is_first=True)
        if "prompt_logprobs" in (self.body.model_extra or {}):
            choice["prompt_logprobs"] = prompt_logprobs(output.prompt_logprobs)
        return choice

    def _chunk_choice(self, index: int, output: RequestOutput, delta: CompletionOutput | Delta, is_first: bool) -> Json:
        if self.body.only_echoes:  # the engine always makes one token
            delta = Delta(index, finish_reason=delta.finish_reason and "length")
        echoes = self.body.echo and is_first
        text = self._prompt_text(output) + delta.text if echoes else delta.text
        choice = {"index": index, "text": text} | self._choice(index, delta)
        if self._params.logprobs is not None:
            choice["logprobs"] = self._format_logprobs(self._logprobs[index], output if echoes else None, delta)
        if self.body.return_token_ids and is_first:
            choice["prompt_token_ids"] = output.prompt_token_ids
        return choice

    def _format_logprobs(
        self, formatter: CompletionLogprobs, echoed: RequestOutput | None, delta: CompletionOutput | Delta
    ) -> Json:
        tokens, logprobs, located = delta.token_ids, list[TokenLogprobs | None](delta.logprobs or ()), []
        if echoed and echoed.prompt_logprobs:
            prompt = echoed.prompt_token_ids
            located = formatter.locate_prompt(self._prompt_text(echoed), prompt, self._encodings.get(echoed.prompt))
            tokens, logprobs = prompt + tokens, echoed.prompt_logprobs + logprobs
        return formatter.format(tokens, logprobs, located + formatter.locate_reply(delta.token_ids))

    def _prompt_text(self, output: RequestOutput) -> str:
        if output.prompt is None:
            return self._handle.input_processor.tokenizer.decode(output.prompt_token_ids, skip_special_tokens=False)
        return output.prompt
