"""`outrider bench` against a server that breaks off."""

import asyncio

import aiohttp
from aiohttp import test_utils, web

from outrider.batch.request_file import TaskRequest
from outrider.bench import timing
from outrider.bench.targets import ServerTarget


async def complete(request):
    response = web.StreamResponse()
    is_doomed = (await request.json())["prompt"] == "doomed"
    await response.prepare(request)
    await response.write(b'data: {"choices": [{"text": "a"}], "usage": {"completion_tokens": 1}}\n\n')
    if is_doomed:
        request.transport.close()
    return response


def test_a_broken_connection_fails_only_its_own_request():
    async def run():
        app = web.Application()
        app.router.add_post("/v1/completions", complete)
        jobs = [TaskRequest("all", "/v1/completions", {"prompt": prompt}) for prompt in ("doomed", "fine")]
        async with test_utils.TestServer(app) as server, aiohttp.ClientSession() as session:
            return await timing.run(ServerTarget(session, str(server.make_url(""))), jobs, concurrency=1)

    doomed, fine = asyncio.run(run()).replies
    assert "the connection failed" in doomed.error
    assert fine.error is None and len(fine.arrivals) == 1
