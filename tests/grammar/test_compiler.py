import subprocess
import sys
import time
from contextlib import closing

import psutil
import pytest
from msgspec.structs import replace

from outrider.errors import InvalidReplyError, InvalidRequestError
from outrider.grammar.compiler import GrammarCompiler, Limits
from outrider.grammar.loader import GrammarLoader
from tests.grammar.toy import EOS_IDS, VOCABULARY, spec_of
from tests.support.cluster import is_alive

UNIQUE = {"type": "array", "items": {"type": "integer"}, "uniqueItems": True}
CALL = {"type": "tag", "begin": "<call>", "content": {"type": "json_schema", "json_schema": UNIQUE}, "end": "</call>"}
CALLS = {"format": {"type": "triggered_tags", "triggers": ["<call>"], "tags": [CALL]}}
BACKTRACKING = "^(a+)+$"
ENDLESS_SCHEMA = {"enum": ["a" * 64 + "!"], "pattern": BACKTRACKING}


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return result


def busy_worker(ancestor):
    """The worker under `ancestor` that is using the processor, once there is one."""

    def workers():
        return [worker for parent in ancestor.children() for worker in parent.children()]

    before = {worker: worker.cpu_times().user for worker in workers()}
    return wait_until(lambda: next((w for w in workers() if w.cpu_times().user > before.get(w, 0) + 0.2), None))


@pytest.mark.parametrize(
    ("spec", "good", "bad", "message"),
    [
        (spec_of(json={"items": UNIQUE}), "[[1, 2]]", "[[1, 1]]", '"uniqueItems" fails at #/0'),
        (spec_of(json=UNIQUE), "[1]", "[1", "not complete JSON"),
        (spec_of(json={"multipleOf": 0.5}), "1.5", "1e999", "cannot be checked"),
        (spec_of("open", json=UNIQUE), "[1, 1]</think>\n[1]", "[1]", "before </think>"),
        (spec_of("optional", regex="a+b"), "<think>x</think> ab", "aa", "complete match"),
        (spec_of(choice=["yes", "no"]), "no", "ye", "complete match"),
        (spec_of(grammar='root ::= "(" root ")" | "x"'), "(x)", "(x", "complete match"),
        (spec_of(structural_tag=CALLS), "[1, 1] <call>[1]</call>", "<call>[1]", "complete match"),
        (spec_of(structural_tag=CALLS), "", "<call>[2, 2]</call> <call>[1]</call>", "uniqueItems"),
    ],
)
def test_check(compiler, spec, good, bad, message):
    compiler.check(spec, good).result()
    with pytest.raises(InvalidReplyError, match=message):
        compiler.check(spec, bad).result()


@pytest.mark.parametrize(
    "constraint",
    [{"regex": "(a"}, {"grammar": "root ::= x"}, {"grammar": 'root ::= "a" root'}, {"structural_tag": {"format": {}}}],
)
def test_a_bad_grammar_is_refused(compiler, constraint):
    with pytest.raises(InvalidRequestError):
        compiler.compile(spec_of(**constraint)).result()


def test_work_is_shared_and_cached(compiler):
    spec = spec_of(regex="shared")
    first, second = compiler.compile(spec), compiler.compile(spec)
    compiler.abandon(first)
    assert second.result() is compiler.compile(spec).result(timeout=0)


def test_tenants_share_no_grammar(compiler):
    first, second = (compiler.compile(replace(spec_of(regex="own"), cache_salt=salt)).result() for salt in "ab")
    assert first is not second and first.serialized != second.serialized  # which keys the proposer's cache


def test_a_salted_grammar_leaves_nothing_in_xgrammars_cache(compiler):
    loader = GrammarLoader(VOCABULARY, EOS_IDS, is_lazy=False)
    for salt in ("a", None):
        loader.load(compiler.compile(replace(spec_of(regex="[a-z]+ own"), cache_salt=salt)).result().serialized)
        assert bool(loader.compiler.get_cache_size_bytes()) == (salt is None)


def test_a_paused_worker_keeps_its_time():
    with closing(GrammarCompiler(VOCABULARY, EOS_IDS, Limits(check_seconds=0.1))) as compiler:
        others = set(psutil.Process().children())
        compiler.check(spec_of(regex="a"), "a").result()
        (parent,) = set(psutil.Process().children()) - others
        (worker,) = parent.children()
        worker.suspend()
        check = compiler.check(spec_of(regex="a"), "a")
        time.sleep(2.5)
        worker.resume()
        check.result()


def test_a_slow_compile_holds_up_nothing_and_stops_when_abandoned(compiler):
    slow = compiler.compile(spec_of(json=ENDLESS_SCHEMA))
    worker = busy_worker(psutil.Process())
    compiler.compile(spec_of(regex="quick")).result()
    compiler.check(spec_of(regex="quick"), "quick").result()
    assert not slow.done()
    compiler.abandon(slow)
    worker.wait(timeout=20)  # under the time limit, which would also stop it


def test_a_crash_fails_that_request_alone(compiler):
    doomed = compiler.compile(spec_of(json=ENDLESS_SCHEMA))
    busy_worker(psutil.Process()).kill()
    with pytest.raises(InvalidRequestError, match="crashed"):
        doomed.result()
    compiler.compile(spec_of(regex="after a crash")).result()


def test_limits_and_close():
    others = set(psutil.Process().children(recursive=True))

    def processes():
        return set(psutil.Process().children(recursive=True)) - others

    limits = Limits(compile_seconds=2, check_seconds=0.3, cache_bytes=50_000, grammar_bytes=200_000)
    with closing(GrammarCompiler(VOCABULARY, EOS_IDS, limits)) as compiler:
        with pytest.raises(InvalidRequestError, match="longer than the limit"):
            compiler.compile(spec_of(json=ENDLESS_SCHEMA)).result()
        with pytest.raises(InvalidReplyError, match="longer than the limit"):
            compiler.check(spec_of(json={"pattern": BACKTRACKING}), '"' + "a" * 64 + '!"').result()
        assert len(processes()) == 1  # only the parent of the workers
        with pytest.raises(InvalidRequestError, match="larger than the limit"):
            compiler.compile(spec_of(regex="ab" * 2000)).result()
        grammars = [compiler.compile(spec_of(regex=f"{n} of many")).result() for n in range(100)]
        assert compiler.compile(spec_of(regex="0 of many")).result() is not grammars[0]
        unfinished = compiler.compile(spec_of(json=ENDLESS_SCHEMA))
        started = processes()
    assert unfinished.exception(timeout=0)
    assert not any(map(is_alive, started))


def test_the_memory_limit():
    with closing(GrammarCompiler(VOCABULARY, EOS_IDS, Limits(memory_bytes=16 << 20))) as compiler:
        with pytest.raises(InvalidRequestError, match="memory"):
            compiler.compile(spec_of(choice=[f"{n} of very many" for n in range(40_000)])).result()
        compiler.compile(spec_of(regex="small")).result()


def test_workers_die_with_their_owner():
    script = (
        "from outrider.grammar.compiler import GrammarCompiler\n"
        "from tests.grammar.toy import *\n"
        f"GrammarCompiler(VOCABULARY, EOS_IDS).check(spec_of(json={{'pattern': {BACKTRACKING!r}}}), '\"{'a' * 64}!\"')"
    )
    with subprocess.Popen([sys.executable, "-c", f"import sys; sys.path = {sys.path}\n{script}.result()"]) as owner:
        try:
            worker = busy_worker(psutil.Process(owner.pid))
            parent = worker.parent()
        finally:
            owner.kill()
    wait_until(lambda: not is_alive(worker) and not is_alive(parent))


def test_a_model_without_eos_is_refused():
    with closing(GrammarCompiler(VOCABULARY, ())) as compiler, pytest.raises(InvalidRequestError, match="EOS"):
        compiler.compile(spec_of(regex="a")).result()
