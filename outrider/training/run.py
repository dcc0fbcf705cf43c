"""The three stages of training: answer, record hidden states, learn. Each goes on where it was interrupted."""

import gc
import hashlib
import shutil
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

import msgspec
import torch
from tqdm.auto import tqdm

from outrider.cluster.plan import make_plan
from outrider.config import Config
from outrider.devices import FAMILIES
from outrider.drafters.learned.loading import HEADS
from outrider.drafters.learned.target import Target
from outrider.errors import ConfigError
from outrider.executor.loader import load_runner
from outrider.models.checkpoint import ModelSpec
from outrider.models.hidden_states import FINAL, STORED
from outrider.models.loading import gb
from outrider.training import answers
from outrider.training.corpus import Corpus, common_tokens, file_of
from outrider.training.recording import Answered, is_recorded, record
from outrider.training.trainer import Trainer, describe


def train(
    config: Config, method: str, data: Sequence[Path], out: Path, work: Path, num_epochs: int, answers_each: int | None
) -> None:
    if (out / "config.json").exists():
        raise ConfigError(f"{out} already holds a model. It was left as it is: choose another folder, or remove it")
    requests = answers.read_requests(data)
    held_back = answers.choose_held_back(len(requests))
    lines = answers.batch_lines(requests, held_back, answers_each)
    spec = make_plan(config).target
    kind, target = HEADS[method], Target(spec)
    aux_layer_ids = kind.trained_aux_layer_ids(target)
    # A folder for each model and set of requests, so that nothing is ever resumed from another's files.
    model = (spec.checkpoint, spec.dtype, spec.quantization, spec.hf_overrides, spec.chat_template, target.context)
    work /= hashlib.sha256(msgspec.json.encode((*model, lines))).hexdigest()[:16]
    for folder in (out, work):
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise ConfigError(f"cannot make the folder {folder}: {error}") from None
    if not (results := work / "answers.jsonl").exists():
        (work / "requests.jsonl").write_text(lines)
        answers.answer(config, work / "requests.jsonl", unfinished := work / "answering.jsonl")
        unfinished.replace(results)
    answered = answers.read_answers(results)
    learned = {number: each for number, each in answered.items() if number not in held_back}
    unseen = {number: each for number, each in answered.items() if number in held_back}
    corpus, unseen_corpus = (Corpus(part, work, aux_layer_ids, kind.trained_depth) for part in (learned, unseen))
    if not corpus.windows or not unseen_corpus.windows:
        raise ConfigError("there is too little to learn from and to hold back: give more requests, with longer answers")
    recording_spec = msgspec.structs.replace(spec, aux_layer_ids=tuple({*aux_layer_ids, FINAL}))
    _record_all(recording_spec, target.hidden_size, answered, work)
    family = FAMILIES[spec.device]
    device = torch.device("cpu" if family.is_emulated else family.training_device)
    trainer = Trainer(kind, target, corpus, common_tokens(list(learned.values()), target.vocab_size), device)
    state_file = work / f"{method}-{num_epochs}.pt"
    acceptance = trainer.train(num_epochs, unseen_corpus, state_file)
    trainer.write(out)
    state_file.unlink(missing_ok=True)
    print(f"Wrote {out}: {describe(acceptance)}. {work} is needed only to train again from the same answers.")


def _record_all(spec: ModelSpec, hidden_size: int, answered: dict[int, Answered], folder: Path) -> None:
    if missing := [number for number in answered if not is_recorded(file_of(folder, number), spec.aux_layer_ids)]:
        num_tokens = sum(len(answered[each].prompt) + sum(map(len, answered[each].answers)) for each in missing)
        needed = num_tokens * len(spec.aux_layer_ids) * hidden_size * STORED.itemsize
        if needed > (free := shutil.disk_usage(folder).free):
            raise ConfigError(f"the hidden states need {gb(needed)} in {folder}, which has {gb(free)} free")
        with closing(load_runner(msgspec.structs.replace(spec, max_num_seqs=1, prefix_cache_bytes=0))) as runner:
            for number in tqdm(missing, "Reading", len(answered), initial=len(answered) - len(missing), mininterval=1):
                record(runner, spec.aux_layer_ids, answered[number], file_of(folder, number))
        del runner
        gc.collect()  # a model's modules refer to each other, and the draft head needs their memory
