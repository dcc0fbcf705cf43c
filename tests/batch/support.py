import json
from contextlib import closing

from outrider.batch.backlog import Shard
from outrider.batch.job import Job


def requests(count, **fields):
    return [{"custom_id": f"r{i}", "prompt": f"the fox {i}", "seed": i, "max_tokens": 4} | fields for i in range(count)]


def jsonl(lines):
    return b"".join((line if isinstance(line, bytes) else json.dumps(line).encode()) + b"\n" for line in lines)


def run_job(handle, source, output, shard=(0, 1), **defaults):
    with closing(Job(str(source), str(output), Shard(*shard), defaults)) as job:
        return job.run(handle)


def results_of(data):
    return sorted(map(json.loads, data.splitlines()), key=lambda result: result["index"])


def texts_of(data):
    return [(result["custom_id"], result["response"]["body"]["choices"][0]["text"]) for result in results_of(data)]


def expected_texts(llm, lines):
    """From the handle, which shares no code with the batch job's reading and writing."""
    options = [{key: line[key] for key in line.keys() - {"custom_id", "prompt"}} for line in lines]
    params = [llm.input_processor.default_params(**fields) for fields in options]
    outputs = llm.generate([line["prompt"] for line in lines], params, use_tqdm=False)
    return [(line["custom_id"], output.outputs[0].text) for line, output in zip(lines, outputs, strict=True)]
