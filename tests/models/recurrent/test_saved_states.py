"""Where states are saved and for how long, on made-up tokens."""

from outrider.kv_cache.block_pool import BlockPool
from outrider.kv_cache.prefix_cache import BlockTable
from outrider.kv_cache.state_cache import create_prefix_cache


def run(cache, prompt, reply=()):
    """Returns the length of the hit."""
    block_table = BlockTable(list(prompt), None)
    hit = cache.start(block_table, len(prompt) - 1)
    for token in (*reply, 0):
        cache.pool.resize(block_table.blocks, len(block_table.tokens))
        use = cache.plan_state_update(block_table, len(block_table.tokens))
        assert use.slot not in dict(use.saves).values()
        cache.publish(block_table, len(block_table.tokens))
        block_table.tokens.append(token)
    cache.release(block_table)
    assert cache.states.num_free == cache.states.num_blocks
    return hit


def new_cache(max_idle_states):
    return create_prefix_cache(BlockPool(99, 2, max_idle=99), 9, max_idle_states)


def test_a_state_is_saved_where_prompts_branch():
    cache = new_cache(5)
    assert [run(cache, [1, 2, 3, 4] + [tail] * 5) for tail in (5, 6, 7)] == [0, 0, 4]


def test_blocks_without_their_state_are_no_hit():
    cache = new_cache(1)
    assert [run(cache, prompt) for prompt in ([1, 2, 3], [1, 2, 3], [4, 5, 6], [1, 2, 3])] == [0, 2, 0, 0]


def test_a_long_reply_keeps_only_its_last_state():
    cache = new_cache(3)
    run(cache, [1, 2, 3], range(40))
    assert run(cache, [1, 2, 9]) == 2 and run(cache, [1, 2, 3, *range(40)]) == 42


def test_a_request_that_ends_in_flight_publishes_nothing():
    cache, block_table = new_cache(3), BlockTable([1, 2, 3], None)
    cache.start(block_table, 2)
    assert cache.plan_state_update(block_table, 3).saves
    cache.release(block_table)
    assert run(cache, [1, 2, 3]) == 0
