"""The cache of resolved ids."""

import numpy as np
import polars as pl

from pipeline.readers import ids


def test_the_caching_resolver_agrees_with_resolve_ids_on_random_sequences_of_files():
    generator = np.random.default_rng(0)
    known = pl.Series([f"{directory}clip{number}" for directory in ("", "a/") for number in range(30)])
    forms = ["clip{}", "a/clip{}", "clip{}.mp4", "x/a/clip{}.mp4", "y/a/clip{}", " clip{}", "unknown{}"]
    resolver = ids.CachingIdResolver(known, None, ())
    for count in generator.integers(0, 12, 40):
        values = [generator.choice(forms).item().format(generator.integers(8)) for _ in range(count)]
        queries = pl.Series(values, dtype=pl.String)
        for _ in range(2):
            assert resolver.resolve_ids(queries).to_list() == ids.resolve_ids(queries, known).to_list()
