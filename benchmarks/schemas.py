"""Asks a model for an instance of each schema in a JSON Lines file, and validates the replies independently."""

import argparse
import json
from collections import Counter
from pathlib import Path

import jsonschema

from outrider import LLM, Chat, InvalidRequestError, SamplingParams, StructuredOutputsParams

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model")
parser.add_argument("schemas", type=Path, help='each line has a "schema"')
args = parser.parse_args()

outcomes: Counter[str] = Counter()
with LLM(args.model, placement="local", max_num_seqs=32) as llm:
    schemas, requests = [], []
    for line in filter(str.strip, args.schemas.read_text(encoding="utf-8-sig").split("\n")):
        schema = json.loads(line)["schema"]
        ask = f"Schema: {json.dumps(schema)[:600]}\n\nWrite one minimal JSON example for this schema."
        constraint = StructuredOutputsParams(json=schema)
        params = SamplingParams(temperature=0.7, seed=0, max_tokens=1024, structured_outputs=constraint)
        try:
            requests.append(llm.input_processor.prepare(Chat(messages=[{"role": "user", "content": ask}]), params))
            schemas.append(schema)
        except InvalidRequestError as error:
            outcomes["refused"] += 1
            print(error)
    for _ in llm.run(requests):
        pass

for schema, request in zip(schemas, requests, strict=True):
    sample = request.output.outputs[0]
    if sample.finish_reason == "stop":
        is_valid = jsonschema.validators.validator_for(schema)(schema).is_valid(json.loads(sample.text))
        outcomes["valid" if is_valid else "SILENTLY INVALID"] += 1
    else:
        outcomes[sample.error.kind if sample.error else "cut off at the token limit"] += 1
        if sample.error:
            print(sample.error.message)
print(dict(outcomes))
