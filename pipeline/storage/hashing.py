"""Hashes for cache keys and splits. They must not change between releases, which would invalidate users' outputs."""

import json
from collections.abc import Iterable

import numpy as np
import xxhash


def hash_to_key(*parts: object) -> str:
    """Return a 16-digit hexadecimal hash of JSON-serializable values."""
    return xxhash.xxh3_64_hexdigest(json.dumps(parts, sort_keys=True).encode())


def hash_strings(strings: Iterable[str]) -> np.ndarray:
    return np.fromiter((xxhash.xxh3_64_intdigest(string.encode()) for string in strings), np.uint64)


def combine_hashes(*columns: np.ndarray) -> np.ndarray:
    """Return one uint64 hash per row of the integer `columns`."""
    state = np.zeros(len(columns[0]), np.uint64)
    for column in columns:
        state = (state ^ column.astype(np.uint64)) + np.uint64(0x9E3779B97F4A7C15)
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):  # SplitMix64
            state = (state ^ state >> np.uint64(shift)) * np.uint64(factor)
    return state


def hash_to_uniform(hashes: np.ndarray, salt: str) -> np.ndarray:
    """Return a deterministic number in [0, 1) for each hash. Numbers for different salts are independent."""
    salts = np.broadcast_to(hash_strings([salt]), len(hashes))
    return (combine_hashes(hashes, salts) >> np.uint64(11)) / float(1 << 53)


def compute_digest(row_hashes: np.ndarray) -> int:
    """Return an order-independent digest. Digests of shards are additive, so compaction changes no key."""
    return int(row_hashes.sum(dtype=np.uint64))


def sum_digests(digests: Iterable[int]) -> int:
    return sum(digests) % (1 << 64)
