"""Compares four ways to draft by the tokens that a step delivers. With its import changed, it runs on vLLM too.

outrider train TARGET --method mlp_speculator --data requests.jsonl --out mlp
outrider train TARGET --method eagle --data requests.jsonl --out eagle
python examples/compare_drafters.py TARGET DRAFT_MODEL mlp eagle

Outrider drafts only where that saves time. Add "adaptive": False to a config to draft in every step.
"""

import argparse

from outrider import LLM, SamplingParams

PROMPTS = [
    "The three primary colours are",
    "def is_prime(number):",
    "To make a cup of tea, first",
    "The longest river in Africa is",
    "Dear neighbour, I am writing because",
    "A binary search works by",
    "Twelve times twelve equals",
    "The difference between weather and climate is",
]

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
for name in ("target", "draft_model", "mlp_speculator", "eagle"):
    parser.add_argument(name)
models = parser.parse_args()

configs = {
    "ngram": {"method": "ngram", "num_speculative_tokens": 5, "prompt_lookup_max": 3},
    "draft model": {"model": models.draft_model, "num_speculative_tokens": 2},
    "MLP speculator": {"model": models.mlp_speculator, "num_speculative_tokens": 2},
    "EAGLE": {"model": models.eagle, "num_speculative_tokens": 2},
}
for name, config in configs.items():
    llm = LLM(model=models.target, speculative_config=config)
    outputs = llm.generate(PROMPTS, SamplingParams(temperature=0, max_tokens=64, ignore_eos=True))
    counts = [0] * (config["num_speculative_tokens"] + 1)  # [i]: steps that delivered more than i tokens
    for output in outputs:
        for position, count in enumerate(output.metrics.spec_token_acceptance_counts):
            counts[position] += count
    print(f"{name}: {sum(counts) / counts[0]:.2f} tokens a step, from {counts}")
