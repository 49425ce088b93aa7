"""Prefetching from an iterator. To map a function with prefetching, use `ThreadPoolExecutor.map(buffersize=...)`."""

from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor


def prefetch_items[Item](items: Iterator[Item]) -> Generator[Item]:
    """Yield `items`, which must not include None. A thread computes each item while the previous one is consumed."""
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(next, items, None)
        while (item := future.result()) is not None:
            future = pool.submit(next, items, None)
            yield item
