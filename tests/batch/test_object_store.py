"""Through s3fs, against moto on loopback."""

import uuid
from contextlib import closing

import fsspec
import pytest
from aiobotocore.client import AioBaseClient
from botocore.exceptions import ClientError
from moto.server import ThreadedMotoServer
from s3fs import S3FileSystem
from s3fs.errors import translate_boto_error

from outrider.batch import outputs
from outrider.batch.backlog import Shard
from outrider.batch.job import Job
from outrider.batch.storage import BatchError
from tests.batch.support import expected_texts, jsonl, requests, run_job, texts_of

LINES = requests(12)


@pytest.fixture(scope="module")
def s3():
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("AWS_DEFAULT_REGION", "us-east-1")
        options = {"endpoint_url": endpoint, "key": "test", "secret": "test"}
        patch.setitem(fsspec.config.conf, "s3", options)
        yield fsspec.filesystem("s3", use_listings_cache=False)
    server.stop()


@pytest.fixture
def bucket(s3, monkeypatch):
    monkeypatch.setattr(outputs, "_PART_BYTES", 2000)
    s3.mkdir(url := f"s3://{uuid.uuid4().hex}")
    s3.pipe_file(f"{url}/in.jsonl", jsonl(LINES))
    return url


def written(s3, bucket):
    return texts_of(b"".join(map(s3.cat_file, s3.find(f"{bucket}/out"))))


def test_parts_resume(llm, s3, bucket):
    run_job(llm, f"{bucket}/in.jsonl", f"{bucket}/out")
    parts = s3.find(f"{bucket}/out")
    assert len(parts) > 3
    s3.rm_file(parts[-1])
    assert "done by an earlier run" in run_job(llm, f"{bucket}/in.jsonl", f"{bucket}/out")
    assert written(s3, bucket) == expected_texts(llm, LINES)
    with pytest.raises(BatchError, match="is an object"):
        run_job(llm, f"{bucket}/in.jsonl", f"{bucket}/in.jsonl")


def test_a_write_that_fails_or_loses_its_answer_is_retried(llm, s3, bucket, monkeypatch):
    faults = [None, "before", None, "after"]

    def flaky(path, data, **options):
        fault = faults.pop(0) if faults else None
        if fault != "before":
            fsspec.asyn.sync(s3.loop, S3FileSystem._pipe_file, s3, path, data, **options)
        if fault:
            raise ConnectionResetError

    monkeypatch.setattr(outputs.Location(bucket).fs, "pipe_file", flaky)
    run_job(llm, f"{bucket}/in.jsonl", f"{bucket}/out")
    assert (faults, written(s3, bucket)) == ([], expected_texts(llm, LINES))


def test_the_slower_of_two_jobs_stops(llm, s3, bucket):
    slower = Job(f"{bucket}/in.jsonl", f"{bucket}/out", Shard(), {})
    run_job(llm, f"{bucket}/in.jsonl", f"{bucket}/out")
    with pytest.raises(BatchError, match="another job"), closing(slower):
        slower.run(llm)
    assert written(s3, bucket) == expected_texts(llm, LINES)


def refuse(monkeypatch, method, code, times):
    """The store answers that many calls with an error, which s3fs translates as usual."""
    call, left = AioBaseClient._make_api_call, [times]

    async def refusing(client, name, parameters):
        if name == method and left[0]:
            left[0] -= 1
            raise ClientError({"Error": {"Code": code, "Message": code}}, name)
        return await call(client, name, parameters)

    monkeypatch.setattr(AioBaseClient, "_make_api_call", refusing)


def test_a_refused_listing_stops_the_job_before_a_model_is_needed(bucket, monkeypatch):
    refuse(monkeypatch, "ListObjectsV2", "AccessDenied", times=99)
    with pytest.raises(BatchError, match=r"cannot list .*/out: PermissionError: AccessDenied"):
        Job(f"{bucket}/in.jsonl", f"{bucket}/out", Shard(), {})


def test_a_listing_that_fails_for_a_moment_is_asked_for_again(llm, bucket, monkeypatch):
    run_job(llm, f"{bucket}/in.jsonl", f"{bucket}/out")
    refuse(monkeypatch, "ListObjectsV2", "BadGateway", times=2)
    assert "(12 done by an earlier run)" in run_job(llm, f"{bucket}/in.jsonl", f"{bucket}/out")


def test_a_folder_is_not_an_empty_input(s3, bucket):
    s3.pipe_file(f"{bucket}/inputs/in.jsonl", jsonl(LINES))
    with pytest.raises(BatchError, match="is a folder"):
        Job(f"{bucket}/inputs", f"{bucket}/out", Shard(), {})


def test_a_race_is_noticed_in_any_stores_wording(llm, s3, bucket, monkeypatch):
    def lose(path, data, **options):
        s3.pipe_file(path, b"the other job's")
        raise translate_boto_error(ClientError({"Error": {"Code": "PreconditionFailed"}}, "PutObject"))

    monkeypatch.setattr(outputs.Location(bucket).fs, "pipe_file", lose)
    with pytest.raises(BatchError, match="another job"):
        run_job(llm, f"{bucket}/in.jsonl", f"{bucket}/out")


def test_a_store_that_ignores_the_condition_keeps_its_parts(llm, s3, bucket, monkeypatch):
    monkeypatch.setattr(outputs.Location(bucket).fs, "pipe_file", lambda path, data, mode: s3.pipe_file(path, data))
    test_the_slower_of_two_jobs_stops(llm, s3, bucket)
