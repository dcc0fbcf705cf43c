"""A random Mamba2 hybrid: plain decoding against transformers, and a verify pass against a one-token pass."""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from outrider import LLM, SamplingParams
from outrider.conformance.tiny import make_tokenizer
from outrider.executor.loader import load_runner
from outrider.models.batch import SequenceInput
from outrider.models.checkpoint import Checkpoint, ModelSpec
from outrider.protocol.messages import StateUpdate

PROMPT = list(range(2, 34))
CONTEXT = 1024


def save_hybrid(folder: str, num_layers: int, dtype: torch.dtype) -> None:
    config = AutoConfig.for_model(
        "granitemoehybrid",
        vocab_size=32768,
        hidden_size=1024,
        shared_intermediate_size=2048,
        num_local_experts=0,
        num_hidden_layers=num_layers,
        layer_types=["full_attention" if index % 8 == 3 else "linear_attention" for index in range(num_layers)],
        num_attention_heads=16,
        num_key_value_heads=4,
        attention_multiplier=0.125,
        mamba_n_heads=32,
        mamba_d_state=128,
        mamba_chunk_size=32,
        tie_word_embeddings=True,
    )
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config, dtype=dtype)
    print(f"{model.num_parameters() / 1e6:.0f}M parameters, {dtype}")
    model.save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)


def timed(function: Callable[..., object], *arguments: object) -> float:
    started = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - started


def tokens_per_second(generate: Callable[[int], object], count: int) -> float:
    """Leaves out the prompt and the first token."""
    generate(2)
    return statistics.median(count / (timed(generate, count + 1) - timed(generate, 1)) for _ in range(3))


def hf_speed(folder: str, dtype: torch.dtype, count: int) -> float:
    model, prompt = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype), torch.tensor([PROMPT])
    return tokens_per_second(lambda n: model.generate(prompt, min_new_tokens=n, max_new_tokens=n), count)


def own_speed(folder: str, count: int) -> float:
    with LLM(folder, placement="local", speculative_config={"method": "none"}, max_model_len=CONTEXT) as llm:
        prompt = {"prompt_token_ids": PROMPT}
        return tokens_per_second(
            lambda n: llm.generate(
                prompt, SamplingParams(temperature=0, max_tokens=n, ignore_eos=True), use_tqdm=False
            ),
            count,
        )


def pass_seconds(folder: str, count: int) -> dict[int, float]:
    """By tokens. A verify pass includes the slowest rollback, which replays all four draft tokens of the last."""
    runner = load_runner(ModelSpec(Checkpoint(folder), max_model_len=CONTEXT))
    num_blocks = CONTEXT // runner.capabilities.block_size
    seconds: dict[int, list[float]] = {1: [], 5: []}
    for step in range(count + 1):
        for slot, size in enumerate(seconds):
            first, position = step * size, max(0, (step - 1) * size + 1)
            state = StateUpdate(slot if step else None, position, slot, first + 1)
            blocks = range(slot * num_blocks, (slot + 1) * num_blocks)
            seconds[size].append(
                timed(runner.forward, [SequenceInput(PROMPT[:size], first, blocks, range(size), state=state)])
            )
    return {size: statistics.median(times[1:]) for size, times in seconds.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=30)
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], default="bfloat16")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        save_hybrid(folder, args.layers, getattr(torch, args.dtype))
        own = own_speed(folder, args.tokens)
        passes = pass_seconds(folder, args.tokens)
        print(f"one token {passes[1] * 1e3:.1f} ms, five tokens {passes[5] * 1e3:.1f} ms: {passes[5] / passes[1]:.2f}x")
        for dtype in sorted({args.dtype, "float32"}):
            hf = hf_speed(folder, getattr(torch, dtype), args.tokens)
            print(f"decoding: {own:.1f} tokens/s, transformers in {dtype} {hf:.1f}: {own / hf:.2f}x")


if __name__ == "__main__":
    main()
