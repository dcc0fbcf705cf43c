"""How far int8 moves a model from 16 bits on a text, cut and scored as llama-perplexity does it."""

import argparse
from pathlib import Path

import torch
from tokenizers import Tokenizer

from outrider.executor.loader import load_runner
from outrider.models.batch import SequenceInput
from outrider.models.checkpoint import Checkpoint, ModelSpec

CHUNK = 512  # tokens, of which the second half is scored

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model")
parser.add_argument("text", type=Path)
parser.add_argument("--chunks", type=int, default=12)
args = parser.parse_args()

runners = [
    load_runner(ModelSpec(Checkpoint.resolve(args.model), quantization=quantization, max_num_batched_tokens=CHUNK))
    for quantization in (None, "int8")
]
tokens = Tokenizer.from_str(runners[0].model_info.tokenizer_json).encode(args.text.read_text(encoding="utf-8-sig")).ids
losses, divergences, agreements = [], [], []
for start in range(0, min(args.chunks, len(tokens) // CHUNK) * CHUNK, CHUNK):
    chunk, scored = tokens[start : start + CHUNK], range(CHUNK // 2, CHUNK - 1)
    seq = SequenceInput(chunk, 0, range(CHUNK // runners[0].capabilities.block_size), scored)
    full, int8 = (torch.tensor(runner.forward([seq])).log_softmax(-1) for runner in runners)
    losses.append(torch.stack([-x[range(len(scored)), chunk[CHUNK // 2 + 1 :]] for x in (full, int8)]))
    divergences.append((full.exp() * (full - int8)).sum(-1))
    agreements.append(full.argmax(-1) == int8.argmax(-1))

loss = torch.cat(losses, dim=1)
full, int8 = loss.mean(1).exp()
error = (loss[1] - loss[0]).std() / loss.shape[1] ** 0.5
print(f"perplexity: 16-bit {full:.4f}, int8 {int8:.4f}, {int8 / full - 1:+.2%} with a standard error of {error:.2%}")
print(
    f"mean KL divergence {torch.cat(divergences).mean():.5f}, same top token {torch.cat(agreements).float().mean():.1%}"
)
