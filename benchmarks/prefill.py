"""Times a GPU's prefill of one long prompt, beside Hugging Face transformers with cuBLAS and SDPA."""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

from outrider import LLM, SamplingParams
from outrider.conformance.shapes import SHAPES, save_llama


def median_ms(action):
    def once():
        started = time.perf_counter()
        action()
        return 1e3 * (time.perf_counter() - started)

    once()
    return statistics.median(once() for _ in range(9))


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--shape", choices=SHAPES, default="8b")
parser.add_argument("--tokens", type=int, default=2047, help="The shapes have 2,048 positions, and one is the reply's.")
args = parser.parse_args()
prompt = torch.randint(2, 300, (1, args.tokens), generator=torch.Generator().manual_seed(0))
with tempfile.TemporaryDirectory() as folder:
    save_llama(Path(folder), args.shape)
    with LLM(folder, device="cuda", placement="local", max_num_seqs=4, enable_prefix_caching=False) as llm:
        request = {"prompt_token_ids": prompt[0].tolist()}, SamplingParams(temperature=0, max_tokens=1)
        ours = median_ms(lambda: llm.generate(*request, use_tqdm=False))
    model = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="sdpa").cuda()
with torch.inference_mode():
    theirs = median_ms(lambda: model(prompt.cuda(), logits_to_keep=1).logits.argmax().item())
print(f"To the first token: Outrider {ours:.1f} ms, transformers {theirs:.1f} ms, {ours / theirs:.2f}x its time")
