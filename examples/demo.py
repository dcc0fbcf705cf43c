"""Answers one prompt on Ray without and with speculation, and compares the speeds."""

from outrider import LLM, SamplingParams

TARGET, DRAFTER = "HuggingFaceTB/SmolLM2-360M-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "Write a Python class for a stack, with push, pop, peek and size methods."

replies = {}
for label, speculation in (("without speculation", {"method": "none"}), ("with speculation", {"model": DRAFTER})):
    print(f"Starting {TARGET} {label}...", flush=True)
    with LLM(TARGET, speculative_config=speculation) as llm:
        messages = [{"role": "user", "content": PROMPT}]
        (replies[label],) = llm.chat(messages, SamplingParams(temperature=0, max_tokens=200), use_tqdm=False)

plain, speculated = (reply.outputs[0] for reply in replies.values())
print(f"\n{PROMPT}\n\n{speculated.text}\n")
for label, reply in replies.items():
    counts = reply.metrics.spec_token_acceptance_counts
    print(f"{label:20} {reply.metrics.tokens_per_second:6.1f} tokens/s, {sum(counts) / counts[0]:.1f} tokens a step")
print("The replies are identical." if plain == speculated else "The replies differ, which is a bug.")
