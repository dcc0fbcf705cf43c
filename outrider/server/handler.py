"""A request body that was checked and prepared, and its reply: whole, or in chunks."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import ClassVar

from outrider.client.handle import Handle
from outrider.client.input_processor import Prompt
from outrider.outputs import CompletionOutput, Delta, RequestOutput
from outrider.sampling_params import SamplingParams
from outrider.server.bodies import Body, GenerationBody
from outrider.server.errors import ApiError, Json

MAX_CHOICES = 2048


def parse_body[B: Body](body_type: type[B], handle: Handle, fields: Json) -> B:
    """Also refuses a body that names another model."""
    body = body_type.model_validate(fields)
    if body.model not in ("", handle.info.model_name, handle.info.config["model"]):
        message = f"the model {body.model[:200]!r} is not served here, only {handle.info.model_name!r} is"
        raise ApiError(404, "model_not_found", message, "model")
    return body


class RequestHandler(ABC):
    """A subclass reads one endpoint's body and shapes its choices. Making one can be slow, as it tokenizes."""

    id_prefix: ClassVar[str]
    reply_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, handle: Handle, body: GenerationBody, prompts: Sequence[Prompt], params: SamplingParams) -> None:
        self.body = body
        self.id = f"{self.id_prefix}-{uuid.uuid4().hex}"
        self._handle = handle
        self._params = params
        self._requests = [handle.input_processor.prepare(prompt, params, body.priority) for prompt in prompts]
        self.outputs = [request.output for request in self._requests]
        self.num_choices = len(prompts) * params.n
        self._num_prompt_tokens = sum(len(output.prompt_token_ids) for output in self.outputs)
        # Running totals, since every chunk may ask for them.
        self._num_generated_tokens = self._num_cached_tokens = 0
        self._started_choices: set[int] = set()
        self._header = {
            "id": self.id,
            "created": int(time.time()),
            "model": handle.info.model_name,
            "system_fingerprint": f"{handle.info.fingerprint}-{handle.info.numeric_class}",
        }

    @abstractmethod
    def _whole_choice(self, index: int, output: RequestOutput, sample: CompletionOutput) -> Json: ...

    @abstractmethod
    def _chunk_choice(self, index: int, output: RequestOutput, delta: Delta, is_first: bool) -> Json: ...

    def _choice(self, index: int, part: CompletionOutput | Delta) -> Json:
        """The fields that both endpoints have."""
        choice: Json = {"index": index, "logprobs": None, "finish_reason": part.finish_reason}
        if part.finish_reason:
            choice["stop_reason"] = part.stop_reason
        if self.body.return_token_ids:
            choice["token_ids"] = part.token_ids
        return choice

    def _extras(self) -> Json:
        """Further fields of the whole reply."""
        return {}

    async def reply(self) -> Json:
        async for _ in self._deltas():
            pass
        return self._whole()

    async def chunks(self) -> AsyncGenerator[Json]:
        options, header = self.body.stream_options, self._header | {"object": self.chunk_object}
        shows_tokens = self.body.return_token_ids or self._params.logprobs is not None
        async with aclosing(self._deltas()) as deltas:
            async for request, delta in deltas:
                if delta.error:  # the stream ends with it, after the text
                    delta.finish_reason = None
                index = request * self._params.n + delta.index
                is_first = index not in self._started_choices
                has_content = delta.text or delta.reasoning or delta.tool_calls or delta.finish_reason
                if is_first or has_content or shows_tokens:
                    self._started_choices.add(index)
                    chunk = header | {"choices": [self._chunk_choice(index, self.outputs[request], delta, is_first)]}
                    yield chunk | {"usage": self.usage()} if options.continuous_usage_stats else chunk
        if options.include_usage:
            yield header | {"choices": [], "usage": self.usage()}

    def usage(self) -> Json:
        return {
            "prompt_tokens": self._num_prompt_tokens,
            "completion_tokens": self._num_generated_tokens,
            "total_tokens": self._num_prompt_tokens + self._num_generated_tokens,
            "prompt_tokens_details": {"cached_tokens": self._num_cached_tokens},
        }

    async def _deltas(self) -> AsyncGenerator[tuple[int, Delta]]:
        """A choice that breaks its constraint lets the others finish. Any other failure cancels them."""
        invalid = None
        async with aclosing(self._handle.arun(self._requests)) as deltas:
            async for request, delta in deltas:
                if delta.error and delta.error.kind != "invalid_reply":
                    raise ApiError.of_failure(delta.error)
                invalid = invalid or delta.error
                output = self.outputs[request]
                self._num_generated_tokens += 0 if self.body.only_echoes else len(delta.token_ids)
                if delta.index == 0 and len(delta.token_ids) == len(output.outputs[0].token_ids) > 0:  # first tokens
                    self._num_cached_tokens += output.num_cached_tokens
                yield request, delta
        if invalid:
            raise ApiError.of_failure(invalid, reply=None if self.body.stream else self._whole())

    def _whole(self) -> Json:
        samples = ((output, sample) for output in self.outputs for sample in output.outputs)
        choices = [self._whole_choice(index, *pair) for index, pair in enumerate(samples)]
        return self._header | {"object": self.reply_object, "choices": choices, "usage": self.usage()} | self._extras()
