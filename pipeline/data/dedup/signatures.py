"""SimHash signatures: the fraction of bits in which two differ estimates the angle between their videos over pi."""

import functools
from dataclasses import dataclass

import numpy as np
import polars as pl
import xxhash

from pipeline.storage.hashing import combine_hashes

BIT_COUNT = 1024
WORD_COUNT = BIT_COUNT // 64
_QUERY_COUNT = 256  # sampled videos whose neighbors are looked up
_NEIGHBOR_RANK = 5  # the nearest neighbor may be a duplicate
# A duplicate is within this factor times the squared neighbor distance. The square tightens the threshold for dense
# features, in which different videos are often close.
_THRESHOLD_FACTOR = 0.14
_MAX_COSINE_DISTANCE = 0.09
_MIN_RELIABLE_FEATURE_DIM = 64  # below this, a large corpus has random near neighbors that a sample does not show
_MIN_HAMMING_DISTANCE = 4  # a smaller angle is below the signature's resolution


def estimate_hamming_distance(cosine_distance: float) -> int:
    """Return the expected number of bits in which two signatures differ."""
    return int(BIT_COUNT * np.arccos(1 - cosine_distance) / np.pi)


def _hash_vectors(vectors: np.ndarray) -> np.ndarray:
    rows = np.ascontiguousarray(vectors)
    return np.fromiter((xxhash.xxh3_64_intdigest(row.data) for row in rows), np.uint64, len(rows))


def _estimate_neighbor_distance(centered: np.ndarray) -> float:
    """Return the median cosine distance to a near neighbor that is not a duplicate, or 0 for too few videos."""
    rank = int(np.clip(len(centered) // 8, 2, _NEIGHBOR_RANK))
    if len(centered) <= rank + 1:
        return 0.0
    directions = centered / np.maximum(np.linalg.norm(centered, axis=1, keepdims=True), 1e-30)
    distances = 1 - directions[:_QUERY_COUNT] @ directions.T  # (queries, videos); rank 0 is the query itself
    return float(np.median(np.partition(distances, rank, axis=1)[:, rank]))


@dataclass(frozen=True)
class SimHasher:
    """The random projection and the duplicate threshold of one modality."""

    center: np.ndarray  # (feature_dim,); subtracted, since a common component would make all videos similar
    neighbor_distance: float

    @classmethod
    def fit(cls, sample: np.ndarray) -> SimHasher:
        """Fit to (videos, feature_dim) vectors in a deterministic random order. Repeated vectors count once."""
        _, first_indices = np.unique(_hash_vectors(sample), return_index=True)
        distinct = sample[np.sort(first_indices)]
        center = np.median(distinct[: 2 * _QUERY_COUNT], axis=0)  # robust to outliers, unlike the mean
        return cls(center, _estimate_neighbor_distance(distinct - center))

    @functools.cached_property
    def hyperplanes(self) -> np.ndarray:
        """The (feature_dim, BIT_COUNT) normals of random hyperplanes through the center."""
        return np.random.default_rng(0).standard_normal((len(self.center), BIT_COUNT), np.float32)

    @property
    def max_distance(self) -> int | None:
        """The largest Hamming distance between duplicates, or None if these features can show only exact ones."""
        cosine_distance = min(_THRESHOLD_FACTOR * self.neighbor_distance**2, _MAX_COSINE_DISTANCE)
        dim_ratio = min(len(self.center) / _MIN_RELIABLE_FEATURE_DIM, 1.0)
        distance = estimate_hamming_distance(cosine_distance * dim_ratio**2)
        return distance if distance >= _MIN_HAMMING_DISTANCE else None

    def compute_signatures(self, vectors: np.ndarray) -> np.ndarray:
        """Return (videos, WORD_COUNT) uint64 words."""
        return np.packbits((vectors - self.center) @ self.hyperplanes > 0, axis=1).view(np.uint64)


def fit_hashers(sample: dict[str, np.ndarray]) -> dict[str, SimHasher]:
    """Return a hasher for each modality that `sample` has, the most discriminative first."""
    present = {name: vectors[vectors.any(axis=1)] for name, vectors in sample.items()}
    hashers = {name: SimHasher.fit(vectors) for name, vectors in present.items() if len(vectors)}
    # rgb is always first, since different videos often have the same music or are silent.
    order = sorted(hashers, key=lambda name: (name != "rgb", -hashers[name].neighbor_distance, name))
    return {name: hashers[name] for name in order}


@dataclass(frozen=True)
class Signatures:
    """Everything that grouping keeps in memory about the videos."""

    exact_hashes: np.ndarray  # (videos,) of all feature values
    bits: dict[str, np.ndarray]  # by modality, (videos, WORD_COUNT)
    is_present: dict[str, np.ndarray]  # by modality, (videos,)

    @classmethod
    def from_features(cls, features: dict[str, np.ndarray], hashers: dict[str, SimHasher]) -> Signatures:
        exact_hashes = combine_hashes(*map(_hash_vectors, features.values()))
        bits = {name: hasher.compute_signatures(features[name]) for name, hasher in hashers.items()}
        return cls(exact_hashes, bits, {name: np.asarray(features[name].any(axis=1)) for name in hashers})

    def to_frame(self) -> pl.DataFrame:
        columns = {f"bits.{name}": bits for name, bits in self.bits.items()}
        columns |= {f"has.{name}": is_present for name, is_present in self.is_present.items()}
        return pl.DataFrame({"exact": self.exact_hashes} | columns)

    @classmethod
    def from_frame(cls, frame: pl.DataFrame, modalities: list[str]) -> Signatures:
        bits = {name: frame[f"bits.{name}"].to_numpy() for name in modalities}
        return cls(frame["exact"].to_numpy(), bits, {name: frame[f"has.{name}"].to_numpy() for name in modalities})

    def compute_distances(self, modality: str, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        """Return the Hamming distance in `modality` for each pair of rows."""
        bits = self.bits[modality]
        return np.bitwise_count(bits[left] ^ bits[right]).sum(axis=1)
