"""The conformance suite's tiny random models, and the stock greedy reply."""

import torch

from outrider.cluster.check.tiny import EOS as EOS
from outrider.cluster.check.tiny import FAMILIES as FAMILIES
from outrider.cluster.check.tiny import IM_START as IM_START
from outrider.cluster.check.tiny import RECURRENT_FAMILIES as RECURRENT_FAMILIES
from outrider.cluster.check.tiny import VOCAB_SIZE as VOCAB_SIZE
from outrider.cluster.check.tiny import load_stock as load_stock
from outrider.cluster.check.tiny import make_tokenizer as make_tokenizer
from outrider.cluster.check.tiny import save_model as save_model
from outrider.cluster.check.tiny import stock_logits as stock_logits


def stock_greedy(model, prompt, count, **options):
    tokens = torch.tensor([prompt])
    options = {"eos_token_id": None, "pad_token_id": EOS, "do_sample": False} | options
    return model.generate(tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=count, **options)[
        0, len(prompt) :
    ].tolist()
