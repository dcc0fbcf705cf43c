"""From logits to tokens: logit processors, noise and logprobs, for the target and the drafters alike."""
