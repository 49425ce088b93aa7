"""Groups duplicates by their signatures.

Sorting by a subset of the signature bits makes duplicates adjacent with high probability. Each video is compared only
with the next few in each of several such orders, so the cost does not depend on how many videos are similar.
"""

from collections.abc import Iterator

import numpy as np

from pipeline.data.catalog.groups import label_components
from pipeline.data.dedup.signatures import WORD_COUNT, Signatures, SimHasher, estimate_hamming_distance

_WINDOW_SIZE = 8  # videos that each video is compared with, per order
_MAX_SECONDARY_DISTANCE = estimate_hamming_distance(0.2)  # in every modality other than the primary one


def _generate_sort_keys(bits: np.ndarray, rows: np.ndarray) -> Iterator[np.ndarray]:
    """Yield each 64-bit word of the signatures, and then that word with its halves swapped."""
    shift = np.uint64(32)
    for word in range(WORD_COUNT):
        key = bits[rows, word]
        yield key
        yield key << shift | key >> shift


def _argsort_stable(key: np.ndarray) -> np.ndarray:
    """Return `np.argsort(key, kind="stable")`, by the several times faster vectorized sort and a sort of the ties."""
    order = np.argsort(key)
    equal = np.flatnonzero(np.diff(key[order]) == 0)
    tied = np.union1d(equal, equal + 1)
    order[tied] = order[tied][np.lexsort((order[tied], key[order[tied]]))]
    return order


def _generate_candidates(key: np.ndarray, max_distance: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield pairs of indices that are neighbors in the order of `key`, and whose keys are as close as duplicates'."""
    expected_distance = max_distance / WORD_COUNT
    max_key_distance = int(expected_distance + 1.5 * np.sqrt(expected_distance) + 1)
    order = _argsort_stable(key)
    sorted_key = key[order]
    for step in range(1, _WINDOW_SIZE + 1):
        indices = np.flatnonzero(np.bitwise_count(sorted_key[:-step] ^ sorted_key[step:]) <= max_key_distance)
        yield order[indices], order[indices + step]


def _verify_candidates(
    signatures: Signatures, primary: str, max_distance: int, left: np.ndarray, right: np.ndarray
) -> np.ndarray:
    """Return a mask of the pairs that are close in the `primary` modality, and in every other that both videos have."""
    is_duplicate = signatures.compute_distances(primary, left, right) <= max_distance
    for name, is_present in signatures.is_present.items():
        if name != primary:
            pairs = np.flatnonzero(is_duplicate & is_present[left] & is_present[right])
            distances = signatures.compute_distances(name, left[pairs], right[pairs])
            is_duplicate[pairs] = distances <= _MAX_SECONDARY_DISTANCE
    return is_duplicate


def _group_near_duplicates(signatures: Signatures, rows: np.ndarray, primary: str, max_distance: int) -> np.ndarray:
    """Return, for each of `rows`, the smallest index in `rows` of a member of its group."""
    groups = np.arange(len(rows))
    for key in _generate_sort_keys(signatures.bits[primary], rows):
        for left, right in _generate_candidates(key, max_distance):
            pairs = np.flatnonzero(groups[left] != groups[right])
            pairs = pairs[_verify_candidates(signatures, primary, max_distance, rows[left[pairs]], rows[right[pairs]])]
            if len(pairs):
                edges = groups[np.stack([left[pairs], right[pairs]])]
                merged_groups = np.arange(len(rows))
                merged_groups[edges] = label_components(*edges)
                groups = merged_groups[groups]
    return groups


def find_group_leaders(signatures: Signatures, hashers: dict[str, SimHasher], rows: np.ndarray) -> np.ndarray:
    """Return, for each of `rows`, the smallest index in `rows` of itself or a duplicate."""
    _, first_indices, inverse = np.unique(signatures.exact_hashes[rows], return_index=True, return_inverse=True)
    groups = np.arange(len(rows))
    remaining = np.sort(first_indices)  # one of each set of identical videos, so that they do not fill the windows
    for name, hasher in hashers.items():
        is_present = signatures.is_present[name][rows[remaining]]
        indices = remaining[is_present]
        remaining = remaining[~is_present]
        if hasher.max_distance is not None and len(indices) > 1:
            groups[indices] = indices[_group_near_duplicates(signatures, rows[indices], name, hasher.max_distance)]
    return groups[first_indices[inverse]]
