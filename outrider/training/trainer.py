"""The training loop. It saves its state every minute, and a resumed run ends with the same weights."""

import itertools
import json
import math
import random
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor
from tqdm.auto import tqdm

from outrider.drafters.learned.base import LearnedHead
from outrider.drafters.learned.loading import TARGET_MARK, TARGET_NAME
from outrider.drafters.learned.target import Target
from outrider.training.corpus import Corpus, Window
from outrider.training.files import writing
from outrider.training.objective import Objective

_WINDOWS_PER_STEP = 8
_LEARNING_RATE_TIMES_WIDTH = 0.8  # wider layers need smaller steps
_WARM_UP, _COOL_DOWN = 0.03, 0.6  # shares of all steps
_SAVE_SECONDS = 60.0


class Trainer:
    def __init__(
        self, kind: type[LearnedHead], target: Target, corpus: Corpus, tokens: Tensor, device: torch.device
    ) -> None:
        self._target, self._corpus, self._device = target, corpus, device
        sample = corpus.batch(random.Random(0).choices(corpus.windows, k=8 * _WINDOWS_PER_STEP), random.Random(0))
        input_sizes = _typical_sizes(sample.hidden_states[sample.learned])
        final_sizes = _typical_sizes(sample.final_states[:, 0])
        with torch.random.fork_rng([]):
            torch.manual_seed(0)
            self.head = kind(*kind.untrained(target, tokens), target).float()
            self.head.start_training(target, input_sizes, final_sizes)
        self.head.to(device)
        self._objective = Objective(target.output[tokens].float().to(device), tokens.to(device), final_sizes.to(device))
        self._learned = {name: weight for name, weight in self.head.named_parameters() if weight.requires_grad}
        self._optimizer = torch.optim.AdamW(self._learned.values(), betas=(0.9, 0.95), weight_decay=0.1, fused=True)

    def train(self, num_epochs: int, held_back: Corpus, state_file: Path) -> list[float]:
        """Returns `acceptance` on the held-back part, which it also shows after each epoch."""
        steps_per_epoch = math.ceil(len(self._corpus.windows) / _WINDOWS_PER_STEP)
        num_steps, first, saved = num_epochs * steps_per_epoch, self._resume(state_file), time.monotonic()
        with tqdm(desc="Training", total=num_steps, initial=first, unit="step", mininterval=1) as bar:
            for step, windows in enumerate(self._schedule(num_epochs)):
                if step < first:
                    continue
                bar.set_postfix(loss=f"{self._step(windows, step, num_steps):.2f}", refresh=False)
                bar.update()
                if (step + 1) % steps_per_epoch == 0 and step + 1 < num_steps:
                    bar.write(f"Epoch {(step + 1) // steps_per_epoch}: {describe(self.acceptance(held_back))}")
                if time.monotonic() > saved + _SAVE_SECONDS:
                    self._save_state(state_file, step + 1)
                    saved = time.monotonic()
        return self.acceptance(held_back)

    def acceptance(self, corpus: Corpus) -> list[float]:
        """For each depth, how often a greedy chain of draft tokens is accepted that far."""
        batches = (corpus.batch(each).to(self._device) for each in itertools.batched(corpus.windows, _WINDOWS_PER_STEP))
        return torch.cat([self._objective.accepted(self.head, batch) for batch in batches]).float().mean(0).tolist()

    def write(self, folder: Path) -> None:
        dtype = self._target.output.dtype
        tensors = {
            name: each.detach().to("cpu", dtype if each.is_floating_point() else None, copy=True).contiguous()
            for name, each in self.head.trained().items()
        }
        with writing(folder / "model.safetensors") as partial:
            save_file(tensors, partial, metadata={"format": "pt"})
        origin = {TARGET_NAME: self._target.name, TARGET_MARK: self._target.mark()}
        config = self.head.config | {"dtype": str(dtype).removeprefix("torch.")} | origin
        with writing(folder / "config.json") as partial:
            partial.write_text(json.dumps(config, indent=1))

    def _schedule(self, num_epochs: int) -> Iterator[Sequence[Window]]:
        for epoch in range(num_epochs):
            shuffled = random.Random(epoch).sample(self._corpus.windows, len(self._corpus.windows))
            yield from itertools.batched(shuffled, _WINDOWS_PER_STEP)

    def _step(self, windows: Sequence[Window], step: int, num_steps: int) -> float:
        share = min(1, (step + 1) / (_WARM_UP * num_steps), (num_steps - step) / (_COOL_DOWN * num_steps))
        self._optimizer.param_groups[0]["lr"] = share * _LEARNING_RATE_TIMES_WIDTH / self._target.hidden_size
        loss = self._objective.loss(self.head, self._corpus.batch(windows, random.Random(step)).to(self._device))
        self._optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self._learned.values(), 1.0, error_if_nonfinite=True)
        self._optimizer.step()
        return loss.item()

    def _save_state(self, file: Path, step: int) -> None:
        with writing(file) as partial:
            torch.save({"step": step, "weights": self._learned, "optimizer": self._optimizer.state_dict()}, partial)

    def _resume(self, file: Path) -> int:
        if not file.exists():
            return 0
        state = torch.load(file, self._device, weights_only=True)
        self.head.load_state_dict(state["weights"], strict=False)
        self._optimizer.load_state_dict(state["optimizer"])
        return state["step"]


def describe(acceptance: list[float]) -> str:
    shares = ", ".join(f"{share:.1%}" for share in acceptance)
    return f"held-back acceptance by depth {shares}, so {1 + sum(acceptance):.2f} tokens a step for such a chain"


def _typical_sizes(rows: Tensor) -> Tensor:
    """By a high quantile and not a mean, since a text's first token has states a thousand times the others'."""
    sizes = rows.abs().kthvalue(math.ceil(0.7 * len(rows)), dim=0).values
    return sizes.clamp(min=0.01 * float(sizes.median()))
