"""`outrider generate`."""

import sys
from typing import Annotated, Any

import msgspec
import typer

from outrider.cli.options import with_config, with_fields
from outrider.config import Config
from outrider.errors import InvalidRequestError
from outrider.outputs import RequestOutput
from outrider.sampling_params import SamplingParams

_DEFAULT_MAX_TOKENS = 256


@with_config
@with_fields("sampling", SamplingParams, panel="Sampling")
def generate(
    config: Config,
    sampling: dict[str, Any],
    prompt: Annotated[str, typer.Argument(help="The prompt, or - to read it from standard input.")],
    raw: Annotated[bool, typer.Option("--raw", help="Do not apply the model's chat template.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the whole output as JSON, logprobs included.")] = False,
) -> None:
    """Answer one prompt."""
    from outrider.chat import Chat
    from outrider.llm import LLM

    min_tokens = SamplingParams.model_validate({"max_tokens": None} | sampling).min_tokens  # fails before any loading
    sampling.setdefault("max_tokens", max(_DEFAULT_MAX_TOKENS, min_tokens))
    text = _read_standard_input() if prompt == "-" else prompt
    with LLM(config) as llm:
        is_chat = bool(llm.info.model_info.chat_templates) and not raw
        request = Chat(messages=[{"role": "user", "content": text}]) if is_chat else text
        prepared = llm.input_processor.prepare(request, llm.input_processor.default_params(**sampling))
        for _, delta in llm.run([prepared]):
            if delta.index == 0 and not as_json:
                print(delta.reasoning, end="", file=sys.stderr, flush=True)
                print(delta.text, end="\n" if delta.finish_reason else "", flush=True)
    output = prepared.output
    if as_json:
        print(msgspec.json.encode(output).decode())
    else:
        for sample in output.outputs[1:]:
            print(f"\n--- sample {sample.index + 1} ---\n{sample.text}")
    if error := next((sample.error for sample in output.outputs if sample.error), None):
        raise error.to_error()
    print(_summary(output), file=sys.stderr)


def _read_standard_input() -> str:
    try:
        return sys.stdin.buffer.read().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InvalidRequestError(f"standard input must be UTF-8 text: {error}") from None


def _summary(output: RequestOutput) -> str:
    metrics, counts = output.metrics, output.metrics.spec_token_acceptance_counts
    cut = ", cut off at the limit" if any(sample.finish_reason == "length" for sample in output.outputs) else ""
    return (
        f"{sum(counts)} tokens{cut}: first after {metrics.time_to_first_token:.2f} s, "
        f"then {metrics.tokens_per_second:.1f} tokens/s, {sum(counts) / counts[0]:.1f} tokens a step"
    )
