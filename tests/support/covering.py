"""Chooses few cases that between them have every pair of values of any two factors."""

import itertools
import random


def pairs_of(case):
    return set(itertools.combinations(sorted(case.items(), key=lambda item: item[0]), 2))


def all_pairs(factors):
    return {
        ((a, x), (b, y))
        for a, b in itertools.combinations(sorted(factors), 2)
        for x, y in itertools.product(factors[a], factors[b])
    }


def cover(setups, factors, cost, seed):
    """Each of the `setups` fixes some factors, and gets cases until no pair is missing. `cost` shuns a case."""
    chooser, missing = random.Random(seed), all_pairs(factors)
    cases = [[] for _ in setups]
    while missing:
        for setup, own in zip(setups, cases, strict=True):
            tries = [{name: chooser.choice(values) for name, values in factors.items()} | setup for _ in range(40)]
            gain, best = max(((pairs_of(case) & missing, case) for case in tries), key=lambda x: len(x[0]) / cost(x[1]))
            if gain:
                own.append(best)
                missing -= gain
    return cases
