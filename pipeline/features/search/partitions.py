"""The files of the search index.

A partition has three files for its videos' segments: product-quantized codes to scan, 16-bit vectors to rescore, and a
table of ids, titles and times. All partitions share one fixed normalizer, so they stay valid after retraining.
"""

from typing import Any

import faiss
import numpy as np
import pyarrow as pa

from pipeline.models.normalizer import Normalizer, apply_signed_power
from pipeline.models.timeline import Timeline

_COLUMNS_PER_CODE = 2  # a code has 4 bits; coarser codes lose the order among a concept's top videos
_INVERTED_LIST_COUNT = 256
_ENCODING_BATCH_SIZE = 4096


def is_compatible(index_normalizer: Normalizer, model_normalizer: Normalizer) -> bool:
    """Return whether codes made with `index_normalizer` can rank videos for a model with `model_normalizer`."""
    if list(index_normalizer.feature_dims.items()) != list(model_normalizer.feature_dims.items()):
        return False
    pairs = zip(index_normalizer.scalings.values(), model_normalizer.scalings.values(), strict=True)
    return all(old.power == new.power and np.log(new.scale / old.scale).std() < 0.15 for old, new in pairs)


def compute_direction_scale(index_normalizer: Normalizer, model_normalizer: Normalizer) -> np.ndarray:
    """Return the (feature_dim,) factors that map a direction from the model's space to that of the codes."""
    factors = []
    for name, old in index_normalizer.scalings.items():
        new = model_normalizer.scalings[name]
        factors.append(new.scale / old.scale / (new.scale / old.scale).mean() * new.norm / old.norm)
    return np.concatenate(factors)


def pad_columns(x: np.ndarray) -> np.ndarray:
    """Return `x` as float32, padded with columns of zeros so that its codes fill an integer number of bytes."""
    return np.ascontiguousarray(np.pad(x, ((0, 0), (0, -x.shape[1] % (2 * _COLUMNS_PER_CODE)))), np.float32)


def train_quantizer(x: np.ndarray, use_inverted_lists: bool) -> bytes:
    """Return a serialized, empty Faiss index that is trained on the normalized segments `x`."""
    x = pad_columns(np.resize(x, (max(len(x), _INVERTED_LIST_COUNT), x.shape[1])))
    feature_dim = x.shape[1]
    code_arguments = (feature_dim // _COLUMNS_PER_CODE, 4, faiss.METRIC_INNER_PRODUCT)
    index: Any = faiss.IndexPQFastScan(feature_dim, *code_arguments)
    if use_inverted_lists:
        index = faiss.IndexIVFPQFastScan(
            faiss.IndexFlatIP(feature_dim), feature_dim, _INVERTED_LIST_COUNT, *code_arguments
        )
        index.by_residual = False
        index.cp.niter = 20
        index.cp.min_points_per_centroid = 1
    index.pq.cp.niter = 10
    index.pq.cp.min_points_per_centroid = 1
    index.train(x)
    return faiss.serialize_index(index).tobytes()


def get_vector_dtype(feature_dim: int) -> np.dtype:
    return np.dtype([("step", "<f4"), ("values", "<i2", (feature_dim,))])


def quantize_features(normalizer: Normalizer, features: dict[str, np.ndarray]) -> np.ndarray:
    """Return the features in 16 bits, after only the invertible steps of normalization."""
    scalings = normalizer.scalings.items()
    x = np.hstack(
        [scaling.center_features(features[name]) * features[name].any(1)[:, None] for name, scaling in scalings]
    )
    vectors = np.empty(len(x), get_vector_dtype(x.shape[1]))
    vectors["step"] = np.abs(x).max(axis=1).clip(1e-20) / 32767
    vectors["values"] = np.rint(x / vectors["step"][:, None])
    return vectors


def dequantize_features(normalizer: Normalizer, vectors: np.ndarray) -> dict[str, np.ndarray]:
    """Invert `quantize_features`."""
    x = vectors["values"] * vectors["step"][:, None]
    features = {}
    for name, columns in normalizer.columns.items():
        scaling = normalizer.scalings[name]
        is_present = x[:, columns].any(axis=1, keepdims=True)
        features[name] = apply_signed_power(
            (x[:, columns] / scaling.scale + scaling.mean) * is_present, 1 / scaling.power
        )
    return features


class PartitionWriter:
    def __init__(self, normalizer: Normalizer, empty_index: bytes) -> None:
        self._normalizer = normalizer
        self._index = faiss.deserialize_index(np.frombuffer(empty_index, np.uint8))
        self._vectors: list[bytes] = []
        self._tables: list[pa.Table] = []

    def add_videos(self, videos: pa.Table, timeline: Timeline) -> None:
        """`videos` has the columns id and title."""
        for start in range(0, len(timeline.times), _ENCODING_BATCH_SIZE):
            batch = {name: values[start : start + _ENCODING_BATCH_SIZE] for name, values in timeline.features.items()}
            self._index.add(pad_columns(self._normalizer(batch)))
            self._vectors.append(quantize_features(self._normalizer, batch).tobytes())
        offsets = 2 * np.append(timeline.first_rows, len(timeline.times))
        times = pa.LargeListArray.from_arrays(offsets, timeline.times.ravel())
        self._tables.append(videos.append_column("times", times))

    def serialize_files(self) -> dict[str, bytes]:
        """Return the content of the partition's three files, by their stored names."""
        table = pa.concat_tables(self._tables).combine_chunks()
        sink = pa.BufferOutputStream()
        with pa.ipc.new_file(sink, table.schema) as writer:
            writer.write_table(table)
        codes = faiss.serialize_index(self._index).tobytes()
        return {"codes": codes, "vectors": b"".join(self._vectors), "names": sink.getvalue().to_pybytes()}
