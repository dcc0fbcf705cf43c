"""Random heads saved in each published layout, each with its equations, which use no cache and none of our code."""

import json
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from safetensors.torch import save_file
from torch.nn.functional import gelu, silu

from tests.support.tiny import VOCAB_SIZE, load_hf_model

COMMON_TOKENS = torch.arange(3, VOCAB_SIZE, 2)  # of a head with a smaller vocabulary
_NUM_HEADS, _NUM_KV_HEADS, _INNER, _EPSILON, _THETA = 2, 1, 50, 1e-5, 500.0


class Published(NamedTuple):
    folder: str
    logits: Callable  # of the committed tokens and a path of draft tokens; NaN for a token that it cannot propose


class Target:
    def __init__(self, folder):
        self.model = load_hf_model(folder)
        self.embedding = self.model.get_input_embeddings().weight.detach()
        self.output = self.model.get_output_embeddings().weight.detach()
        self.width, self.num_layers = self.embedding.shape[1], self.model.config.num_hidden_layers

    @torch.no_grad()
    def states(self, tokens, layers=(-1,)):
        """At each position but the last. They travel as bfloat16."""
        outputs = self.model(torch.tensor([tokens[:-1]]), output_hidden_states=True, use_cache=False)
        return torch.cat([outputs.hidden_states[layer][0] for layer in layers], dim=1).bfloat16().float()


def matrix(rows, columns):
    return torch.randn(rows, columns) / columns**0.5


def gain(width):
    return 1 + 0.3 * torch.randn(width)


def rms(x, weight=1.0, epsilon=_EPSILON):
    return weight * x / (x.pow(2).mean(-1, keepdim=True) + epsilon).sqrt()


def spread(logits, tokens):
    return logits if tokens is None else torch.full((VOCAB_SIZE,), torch.nan).index_put((tokens,), logits)


def medusa(target, layout):
    width, tokens = target.width, COMMON_TOKENS if layout == "vllm-truncated" else None
    blocks = [[(matrix(width, width), torch.randn(width)) for _ in range(2)] for _ in range(3)]
    outputs = [matrix(VOCAB_SIZE, width)] * 3 if tokens is not None else [matrix(VOCAB_SIZE, width) for _ in range(3)]
    scale, tensors = 1.0 if layout == "original" else 0.5, {}
    config = {"medusa_num_heads": 2, "medusa_num_layers": 2}  # published configs miscount too
    if layout != "original":
        config = {"model_type": "medusa", "hidden_size": width, "vocab_size": VOCAB_SIZE, "logit_scale": scale}
    if layout == "vllm":
        blocks = [[(weight, None) for weight, _ in block] for block in blocks]
    for i, block in enumerate(blocks):
        for j, (weight, bias) in enumerate(block):
            name = f"{i}.{j}.linear" if layout == "original" else f"medusa_heads.blocks.{i}.layers.{j}"
            tensors |= {f"{name}.weight": weight} | ({} if bias is None else {f"{name}.bias": bias})
        if tokens is None:
            tensors[f"{i}.2.weight" if layout == "original" else f"lm_heads.{i}.weight"] = outputs[i]
    if tokens is not None:
        tensors |= {"lm_head.weight": outputs[0], "token_map": tokens}
        config |= {"truncated_vocab_size": len(tokens), "original_lm_head": True, "medusa_fc_bias": True}

    def logits(text, path):
        x = target.states(text)[-1]
        for weight, bias in blocks[len(path)]:
            x = x + silu(weight @ x + (0 if bias is None else bias))
        whole = scale * outputs[len(path)] @ x
        return whole if tokens is None else spread(whole[tokens], tokens)

    return config, tensors, "medusa_lm_head.pt" if layout == "original" else "model.safetensors", logits


def mlp_speculator(target, layout):
    is_tied, count = layout != "untied", 3
    inner = 40 if is_tied else target.width

    def stage(index):
        tables = {"emb": matrix(VOCAB_SIZE, inner), "head": matrix(VOCAB_SIZE, inner), "ln": gain(inner)}
        parts = tables | {"proj": matrix(inner, inner if index else target.width)}
        return {f"{name}.{{}}.weight": each for name, each in parts.items()} | {"ln.{}.bias": torch.randn(inner)}

    stages = [stage(index) for index in range(count)]
    if is_tied:
        stages[1] = stages[2] = stages[0] | {"proj.{}.weight": stages[1]["proj.{}.weight"]}
    tensors = {name.format(i): each.clone() for i in range(count) for name, each in stages[i].items()}
    if layout == "tied":
        tensors = {f"speculator.{name}": each for name, each in tensors.items() if ".0." in name or "proj.1" in name}
    config = {"model_type": "mlp_speculator", "vocab_size": VOCAB_SIZE, "emb_dim": target.width, "n_predict": count}
    config |= {"inner_dim": inner if is_tied else 0, "tie_weights": is_tied, "scale_input": is_tied}

    def logits(text, path):
        a = 0.5 ** (0.5 / count)
        b, s = math.sqrt((1 - a * a) * inner / 2), target.states(text)[-1]
        if is_tied:
            s = rms(s, epsilon=1e-6) / math.sqrt(2)
        for token, w in zip((text[-1], *path), stages, strict=False):
            mixed = a * w["proj.{}.weight"] @ s + b * w["emb.{}.weight"][token]
            s = gelu(rms(mixed, w["ln.{}.weight"], 1e-6) + w["ln.{}.bias"])
        return stages[len(path)]["head.{}.weight"] @ s

    return config, tensors, "model.safetensors", logits


def _decoder(width, input_width, has_bias=False, has_head_norms=False):
    size = width // _NUM_HEADS
    config = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "num_hidden_layers": 1}
    config |= {"hidden_size": width, "vocab_size": VOCAB_SIZE, "rms_norm_eps": _EPSILON, "rope_theta": _THETA}
    config |= {"num_attention_heads": _NUM_HEADS, "num_key_value_heads": _NUM_KV_HEADS, "intermediate_size": _INNER}
    w = {"self_attn.o_proj.weight": matrix(width, width), "post_attention_layernorm.weight": gain(width)}
    for name, count in (("q", _NUM_HEADS), ("k", _NUM_KV_HEADS), ("v", _NUM_KV_HEADS)):
        w[f"self_attn.{name}_proj.weight"] = 1.5 * matrix(count * size, input_width)
        if has_bias:
            w[f"self_attn.{name}_proj.bias"] = torch.randn(count * size)
    w |= {f"mlp.{name}_proj.weight": matrix(_INNER, width) for name in ("gate", "up")}
    w["mlp.down_proj.weight"] = matrix(width, _INNER)
    w |= {f"self_attn.{name}_norm.weight": gain(size) for name in "qk" * has_head_norms}

    def last_position(residual, inputs):
        def project(name):
            flat = inputs @ w[f"self_attn.{name}_proj.weight"].T + w.get(f"self_attn.{name}_proj.bias", 0)
            heads, norm = flat.view(len(inputs), -1, size), w.get(f"self_attn.{name}_norm.weight")
            return heads if norm is None else rms(heads, norm)

        def turn(x):
            angles = torch.arange(len(x))[:, None, None] * _THETA ** (-torch.arange(0, size, 2) / size)
            turned = torch.complex(*x.chunk(2, dim=2)) * torch.polar(torch.ones_like(angles), angles)
            return torch.cat([turned.real, turned.imag], dim=2)

        shares = (turn(project("q"))[-1] @ turn(project("k"))[:, 0].T / size**0.5).softmax(1)
        r = residual + w["self_attn.o_proj.weight"] @ (shares @ project("v")[:, 0]).flatten()
        n = rms(r, w["post_attention_layernorm.weight"])
        return r + w["mlp.down_proj.weight"] @ (silu(w["mlp.gate_proj.weight"] @ n) * (w["mlp.up_proj.weight"] @ n))

    return config, w, last_position


def eagle(target, layout):
    width, is_old = target.width, layout == "old-vllm"
    config, w, last_position = _decoder(width, width, has_bias=layout == "pickled")
    embedding, fc = torch.randn(VOCAB_SIZE, width), matrix(width, 2 * width)
    bias = torch.randn(width) if layout == "pickled" else 0
    output, tokens = (matrix(len(COMMON_TOKENS), width), COMMON_TOKENS) if is_old else (target.output, None)
    if is_old:
        w["input_layernorm.weight"] = gain(width)
    tensors = {f"layers.0.{name}": each for name, each in w.items()} | {"embed_tokens.weight": embedding}
    if is_old:
        tensors = {f"model.model.{name}": each for name, each in tensors.items()}
        tensors |= {"lm_head.weight": output, "token_map": tokens}
        config = {"model_type": "eagle", "model": config, "truncated_vocab_size": len(tokens)}
    tensors |= {"fc.weight": fc} | ({"fc.bias": bias} if layout == "pickled" else {})

    def logits(text, path):
        states, later = list(target.states(text)), list(text[1:])
        for draft_token in (*path, None):
            x = torch.cat([embedding[later], torch.stack(states)], dim=1) @ fc.T + bias
            states.append(last_position(x[-1], rms(x, w["input_layernorm.weight"]) if is_old else x))
            later.append(draft_token)
        return spread(output @ states[-1], tokens)

    return config, tensors, "pytorch_model.bin" if layout == "pickled" else "model.safetensors", logits


def eagle3(target, layout):
    count, is_speculators = target.num_layers, layout.startswith("speculators")
    width = 48 if is_speculators else target.width
    layers = {"original": (2, count // 2, count - 3), "specforge-final": (-1,)}.get(layout, (1, count - 1, 1))
    config, w, last_position = _decoder(width, 2 * width, has_head_norms=layout == "speculators")
    w |= {"hidden_norm.weight": gain(width), "input_layernorm.weight": gain(width)}
    fc, norm, output = matrix(width, 3 * target.width), gain(width), matrix(len(COMMON_TOKENS), width)
    tensors = {("layers.0." if is_speculators else "midlayer.") + name: each for name, each in w.items()}
    tensors |= {"fc.weight": fc, "norm.weight": norm, "lm_head.weight": output}
    tensors["d2t"] = COMMON_TOKENS - torch.arange(len(COMMON_TOKENS))
    tensors["t2d"] = torch.isin(torch.arange(VOCAB_SIZE), COMMON_TOKENS)
    embedding, is_normed = target.embedding, layout == "speculators-normed"
    if layout.startswith("specforge"):
        options = {"eagle_aux_hidden_state_layer_ids": [0, count - 2, 0], "use_aux_hidden_state": len(layers) > 1}
        config |= {"architectures": ["LlamaForCausalLMEagle3"], "eagle_config": options}
    if layout == "specforge":
        tensors["fc.bias"] = torch.randn(width)
    if is_speculators:
        embedding = tensors["embed_tokens.weight"] = torch.randn(VOCAB_SIZE, width)
        config = {"speculators_model_type": "eagle3", "transformer_layer_config": config}
        config |= {"target_hidden_size": target.width, "eagle_aux_hidden_state_layer_ids": list(layers)}
    if layout == "speculators":
        tensors["input_norm.weight"], config["norm_before_fc"] = gain(3 * target.width), True
    if is_normed:
        config |= {"norm_before_residual": True, "norm_output": True, "fc_norm": True}
        tensors |= {f"fc_norm.{index}.weight": gain(target.width) for index in range(3)}
    config["draft_vocab_size"] = len(COMMON_TOKENS)

    def logits(text, path):
        aux_states = target.states(text, layers)
        if "input_norm.weight" in tensors:
            aux_states = rms(aux_states, tensors["input_norm.weight"])
        if is_normed:
            parts = aux_states.chunk(3, dim=1)
            aux_states = torch.cat([rms(parts[i], tensors[f"fc_norm.{i}.weight"]) for i in range(3)], dim=1)
        states = list(aux_states @ fc.T + tensors.get("fc.bias", 0) if len(layers) > 1 else aux_states)
        later = list(text[1:])
        for draft_token in (*path, None):
            normed = rms(torch.stack(states), w["hidden_norm.weight"])
            joined = torch.cat([rms(embedding[later], w["input_layernorm.weight"]), normed], dim=1)
            new = last_position(normed[-1] if is_normed else states[-1], joined)
            states.append(rms(new, norm) if is_normed else new)
            later.append(draft_token)
        return spread(output @ rms(new, norm), COMMON_TOKENS)

    return config, tensors, "model.safetensors", logits


LAYOUTS = {
    "medusa": (medusa, ["vllm-truncated", "vllm", "original"]),
    "mlp_speculator": (mlp_speculator, ["tied", "tied-repeated", "untied"]),
    "eagle": (eagle, ["original", "pickled", "old-vllm"]),
    "eagle3": (eagle3, ["specforge", "specforge-final", "original", "speculators", "speculators-normed"]),
}


def publish(folder, target_folder, method, layout=None):
    """The method's first layout fits a target of any depth."""
    make, layouts = LAYOUTS[method]
    torch.manual_seed(0)
    config, tensors, file, logits = make(Target(target_folder), layout or layouts[0])
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    (save_file if file.endswith(".safetensors") else torch.save)(tensors, folder / file)
    return Published(str(folder), logits)
