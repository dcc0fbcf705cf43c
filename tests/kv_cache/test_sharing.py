"""The pool and the planner, on made-up tokens."""

from outrider.kv_cache.block_pool import BlockPool
from outrider.kv_cache.prefix_cache import BlockTable, PrefixCache
from outrider.protocol.messages import RequestSpec
from outrider.sched.admission import admit_waiting
from outrider.sched.planning import Planner
from outrider.sched.request import Request
from outrider.sched.waiting import WaitingQueue


def leave(cache, tokens):
    block_table = BlockTable(tokens, None)
    cache.start(block_table, len(tokens))
    cache.pool.resize(block_table.blocks, len(tokens))
    cache.publish(block_table, len(tokens))
    cache.release(block_table)


def cached(cache, tokens, salt=None):
    return cache.num_cached(BlockTable(tokens, salt), len(tokens))


def test_a_block_matches_only_after_the_same_tokens_and_salt():
    cache = PrefixCache(BlockPool(8, 2, max_idle=8))
    leave(cache, [1, 2, 3, 4, 5])
    leave(cache, [7, 8])
    assert [cached(cache, tokens) for tokens in ([1, 2, 3, 4, 5, 6], [7, 8, 3, 4], [3, 4])] == [4, 2, 0]
    assert cached(cache, [1, 2], salt="") == cached(cache, [1, 2], salt="None") == 0


def test_the_least_recently_used_text_is_evicted_from_its_end():
    cache = PrefixCache(BlockPool(100, 1, max_idle=4))
    for tokens in ([1, 2], [3, 4], [1, 2], [5]):
        leave(cache, tokens)
    assert [cached(cache, tokens) for tokens in ([1, 2], [3, 4], [5])] == [2, 1, 1]
    assert cache.pool.num_free == 100
    for token in range(10, 50):
        leave(cache, [token])
    assert cache.pool.take() <= 4  # memory beyond the cap was never touched


def test_a_held_block_is_never_evicted():
    cache = PrefixCache(BlockPool(3, 1, max_idle=3))
    leave(cache, [1, 2])
    first, second = BlockTable([1, 2], None), BlockTable([1, 2], None)
    assert cache.start(first, 2) == cache.start(second, 2) == 2
    cache.release(first)
    for token in range(10, 15):
        leave(cache, [token])
    assert cached(cache, [1, 2]) == 2 and cache.pool.num_free == 1


def test_admission_follows_the_prefix_until_its_scorer_is_much_busier():
    waiting = WaitingQueue()
    other, holder = planners = [Planner(BlockPool(99, 2, max_idle=9), waiting, 99, 99) for _ in range(2)]
    leave(holder.prefix_cache, [1, 2, 3, 4])

    def submit(key):
        waiting.push(Request(key, "client", RequestSpec(key, [1, 2, 3, 4, 5], 1), None, ()))
        admit_waiting(waiting, planners)

    for key in range(9):
        submit(key)
    assert (len(holder.running), len(other.running)) == (9, 0)
    submit(9)
    assert (len(holder.running), len(other.running)) == (9, 1)
