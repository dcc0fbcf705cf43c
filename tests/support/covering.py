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


def cover(setups, factors, is_allowed, seed):
    """Each of the `setups` fixes some factors, and gets cases until no pair is missing."""
    chooser, missing = random.Random(seed), all_pairs(factors)
    cases = [[] for _ in setups]
    while missing:
        for setup, own in zip(setups, cases, strict=True):
            tries = (
                {name: chooser.choice(values) for name, values in factors.items()} | setup for _ in itertools.count()
            )
            best = max(itertools.islice(filter(is_allowed, tries), 100), key=lambda case: len(pairs_of(case) & missing))
            if pairs_of(best) & missing:
                own.append(best)
                missing -= pairs_of(best)
    return cases
