"""Tells from a checkpoint which kind of draft head it is, if any, and loads it for a target."""

import contextlib
from collections.abc import Iterator

from outrider.drafters.learned.base import LearnedHead
from outrider.drafters.learned.eagle import Eagle
from outrider.drafters.learned.eagle3 import Eagle3
from outrider.drafters.learned.files import Files
from outrider.drafters.learned.medusa import Medusa
from outrider.drafters.learned.mlp_speculator import MlpSpeculator
from outrider.drafters.learned.target import Target
from outrider.drafters.spec import DrafterSpec
from outrider.errors import ConfigError

TARGET_NAME, TARGET_MARK = "base_model_name_or_path", "outrider_target_mark"
# By method. The first that recognizes a checkpoint gets it.
HEADS: dict[str, type[LearnedHead]] = {
    "medusa": Medusa,
    "mlp_speculator": MlpSpeculator,
    "eagle3": Eagle3,
    "eagle": Eagle,
}


def find_method(spec: DrafterSpec) -> str | None:
    """None if the drafter's checkpoint is no head."""
    if not spec.model:
        return None
    files = Files(spec.model.checkpoint)
    found = next((method for method, kind in HEADS.items() if kind.recognizes(files)), None)
    if spec.method and spec.method != (found or "draft_model"):
        kind = f"a head of the method {found}" if found else "no known kind of head"
        raise ConfigError(f"the method is {spec.method}, but {files.checkpoint.source} is {kind}")
    return found


def find_aux_layer_ids(spec: DrafterSpec) -> tuple[int, ...]:
    """The hidden states that the target must keep for this drafter."""
    if not (method := find_method(spec)):
        return ()
    assert spec.model
    files = Files(spec.model.checkpoint)
    with _naming(method, files):
        return HEADS[method].aux_layer_ids(files.config, Target(spec.target))


def read_head(method: str, files: Files, target: Target) -> LearnedHead:
    with _naming(method, files):
        head = HEADS[method](files.config, files.tensors(), target)
        verifier = files.config.get("speculators_config", {}).get("verifier", {})
        name = files.config.get(TARGET_NAME) or verifier.get("name_or_path")
        target.expect_maker(name, files.config.get(TARGET_MARK))
    del head.weights  # or it would keep the modules that a device replaces
    return head


@contextlib.contextmanager
def _naming(method: str, files: Files) -> Iterator[None]:
    start = f"cannot draft with the {method} head {files.checkpoint.source}"
    try:
        yield
    except KeyError as error:
        raise ConfigError(f"{start}: its config.json lacks or does not know {error}") from error
    except (ValueError, TypeError, AttributeError) as error:
        raise ConfigError(f"{start}: {error}") from error
