"""Renders the Helm chart with each example's values, and validates the result against KubeRay's CRDs.

python scripts/check_manifests.py KUBERAY/ray-operator/config/crd/bases
"""

import argparse
import json
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jsonschema
import yaml

DEPLOY = Path(__file__).parent.parent / "deploy"
EXAMPLES = ["default", *sorted(path.stem for path in (DEPLOY / "examples").glob("*.yaml"))]


def render(example: str = "default", values: dict[str, Any] | None = None, release: str = "llm") -> list[Any]:
    files = [] if example == "default" else [f"--values={DEPLOY / 'examples' / example}.yaml"]
    command = ["helm", "template", release, str(DEPLOY / "chart"), *files, "--values=-"]
    result = subprocess.run(command, input=json.dumps(values or {}), capture_output=True, text=True)
    if result.returncode:
        raise ValueError(result.stderr)
    return list(filter(None, yaml.safe_load_all(result.stdout)))


def read_schemas(folder: Path) -> dict[tuple[str, str], Any]:
    """By apiVersion and kind."""
    loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
    specs = [yaml.load(path.read_bytes(), loader)["spec"] for path in folder.glob("ray.io_*.yaml")]
    return {
        (f"{spec['group']}/{version['name']}", spec["names"]["kind"]): _strict(version["schema"]["openAPIV3Schema"])
        for spec in specs
        for version in spec["versions"]
    }


def _strict(schema: Any) -> Any:
    """Kubernetes drops a field that the schema lacks, so a misspelt one must count as a fault."""
    if "properties" in schema and not schema.get("x-kubernetes-preserve-unknown-fields"):
        schema.setdefault("additionalProperties", False)
    for child in (*schema.get("properties", {}).values(), schema.get("items"), schema.get("additionalProperties")):
        if isinstance(child, dict):
            _strict(child)
    return schema


def find_faults(manifest: Any, schemas: dict[tuple[str, str], Any]) -> Iterator[str]:
    if schema := schemas.get((manifest["apiVersion"], manifest["kind"])):
        for error in jsonschema.Draft4Validator(schema).iter_errors(manifest):
            yield f"{error.json_path}: {error.message}"
    else:
        yield f"the folder has no CRD for {manifest['kind']} in {manifest['apiVersion']}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("crds", type=Path, help="the folder of ray.io_rayclusters.yaml and ray.io_rayjobs.yaml")
    schemas = read_schemas(parser.parse_args().crds)
    if not shutil.which("helm"):
        sys.exit("helm is not on PATH")
    has_failed = False
    for example in EXAMPLES:
        (manifest,) = (each for each in render(example) if each["apiVersion"].startswith("ray.io/"))
        faults = list(find_faults(manifest, schemas))
        print(f"{example}: the {manifest['kind']} is {'invalid' if faults else 'valid'}", *faults, sep="\n  ")
        has_failed |= bool(faults)
    sys.exit(has_failed)


if __name__ == "__main__":
    main()
