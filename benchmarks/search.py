"""Queries over a million videos through the index, against the exact scan."""

import statistics

import numpy as np

import pipeline
from benchmarks import synthetic
from benchmarks.timing import SMOKE_SIZE, get_repeat_count, run_webly, time_call

_CONCEPTS = (0, 3, 12, 40, 130, 400, 900, 1700, 3000, 4000)  # from the most frequent to rare ones


def _compute_recall(hits, expected):
    return len({hit["id"] for hit in hits} & {hit["id"] for hit in expected}) / len(expected)


def run_benchmark(directory, size):
    concepts = _CONCEPTS if size > SMOKE_SIZE else _CONCEPTS[:2]
    offset = 120 if size > SMOKE_SIZE else 1  # to a concept of the same family, which a tiny corpus lacks
    both = f"c0 and c{offset}"
    only_first = f"c3 and not c{3 + offset}"
    # Most of the corpus is only searched, which keeps training short.
    job = synthetic.write_job(directory, int(100_000 * size), int(900_000 * size))
    run_webly("run", job, "truth=", "index=true")
    indexed = pipeline.searcher(job)
    exact = pipeline.searcher(job, exact=True)
    queries = [f"c{index}" for index in concepts]
    scan_seconds = []
    recalls = {}
    for query in [*queries, both, only_first]:
        expected = []
        scan_seconds.append(time_call(lambda query=query, expected=expected: expected.extend(exact.search(query, 100))))
        recalls[query] = _compute_recall(indexed.search(query, 100), expected)
    query_seconds = statistics.median(time_call(indexed.search, query, 100) for query in queries * 3)
    repeat_count = get_repeat_count(size, 5)
    return {
        "ratio": statistics.median(scan_seconds) / query_seconds,
        "query_ms": 1000 * query_seconds,
        "recall": np.mean([recalls[query] for query in queries]),
        "lowest_recall": min(recalls[query] for query in queries),
        "recall_of_and": recalls[both],
        "recall_of_and_not": recalls[only_first],
        "recall_of_like": _compute_recall(indexed.like("0-0", 100), exact.like("0-0", 100)),
        "command_s": statistics.median(run_webly("search", job, query).seconds for query in queries[:repeat_count]),
        "help_s": statistics.median(run_webly("--help").seconds for _ in range(repeat_count)),
    }
