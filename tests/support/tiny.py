"""The conformance suite's tiny random models, and the HF model's greedy reply."""

import torch

from outrider.conformance.tiny import EOS as EOS
from outrider.conformance.tiny import FAMILIES as FAMILIES
from outrider.conformance.tiny import IM_START as IM_START
from outrider.conformance.tiny import RECURRENT_FAMILIES as RECURRENT_FAMILIES
from outrider.conformance.tiny import VOCAB_SIZE as VOCAB_SIZE
from outrider.conformance.tiny import hf_logits as hf_logits
from outrider.conformance.tiny import load_hf_model as load_hf_model
from outrider.conformance.tiny import make_tokenizer as make_tokenizer
from outrider.conformance.tiny import save_model as save_model


def hf_greedy(model, prompt, count, **options):
    tokens = torch.tensor([prompt])
    options = {"eos_token_id": None, "pad_token_id": EOS, "do_sample": False} | options
    return model.generate(tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=count, **options)[
        0, len(prompt) :
    ].tolist()
