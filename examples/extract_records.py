"""Extracts typed records from documents in a Ray job, stops the job halfway, and resumes it.

    python examples/extract_records.py /mnt/shared/invoices 2000 HuggingFaceTB/SmolLM2-360M-Instruct

The cluster's nodes must see the folder, and RAY_API_SERVER_ADDRESS names a cluster on another machine. What follows
the number of documents goes to `outrider batch`.
"""

import datetime
import json
import random
import subprocess
import sys
import time
import uuid
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field
from ray.job_submission import JobSubmissionClient


class Invoice(BaseModel):
    customer: str = Field(max_length=30)
    amount: int = Field(ge=0, le=100_000)
    currency: Literal["EUR", "GBP", "USD"]
    due: datetime.date


def made_up_document(number: int) -> str:
    pick = random.Random(number).choice
    customer = f"{pick(['North', 'Harbour', 'Granite', 'Maple'])} {pick(['Bakery', 'Freight', 'Optics'])}"
    due = datetime.date(2026, 1, 1) + datetime.timedelta(days=pick(range(365)))
    return f"The customer {customer} owes {pick(range(10, 5000))} {pick(['EUR', 'GBP', 'USD'])}, due on {due}."


def request_for(number: int) -> dict:
    return {
        "custom_id": f"invoice-{number}",
        "messages": [{"role": "user", "content": f"Write this invoice as JSON.\n\n{made_up_document(number)}"}],
        "structured_outputs": {"json": Invoice.model_json_schema(), "disable_any_whitespace": True},
        "temperature": 0,
    }


def main(folder: Path, count: int, model_options: list[str]) -> None:
    source, output = folder / "requests.jsonl", folder / "replies.jsonl"
    folder.mkdir(parents=True, exist_ok=True)
    source.write_text("".join(json.dumps(request_for(number)) + "\n" for number in range(count)))
    batch = ["outrider", "batch", *model_options, "-i", str(source), "-o", str(output)]

    jobs, first_id = JobSubmissionClient(), f"invoices-{uuid.uuid4().hex}"
    with subprocess.Popen(["ray", "job", "submit", "--submission-id", first_id, "--", *batch]) as first:
        while first.poll() is None and not (output.exists() and output.read_bytes().count(b"\n") >= count // 2):
            time.sleep(0.1)
        jobs.stop_job(first_id)  # as `ray job stop` does

    subprocess.run(["ray", "job", "submit", "--", *batch], check=True)  # the same command resumes it

    invoices = {}
    for result in map(json.loads, output.read_bytes().splitlines()):
        if result["error"]:
            print(f"{result['custom_id']} failed: {result['error']['message']}")
        else:
            reply = result["response"]["body"]["choices"][0]["message"]["content"]
            invoices[result["custom_id"]] = Invoice.model_validate_json(reply)
    print(f"Extracted {len(invoices)} of {count} invoices.\n{made_up_document(0)}\n{invoices.get('invoice-0')!r}")


if __name__ == "__main__":
    if len(sys.argv) < 4:
        sys.exit(__doc__)
    main(Path(sys.argv[1]).resolve(), int(sys.argv[2]), sys.argv[3:])
