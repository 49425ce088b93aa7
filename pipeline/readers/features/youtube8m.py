"""Reading YouTube-8M TFRecord files without TensorFlow."""

import struct
from typing import Any

import google_crc32c
import numpy as np
import polars as pl
import pyarrow as pa

from pipeline.errors import InputError
from pipeline.models.timeline import Samples
from pipeline.readers.features.feature_source import FeatureArrays, FeatureSource, FileScan
from pipeline.storage import files

# The slots for `tfrecord.find_spans`. The keys cover the 2017 and 2018 releases, at video and frame level.
_ID_SLOT = 0
_LABELS_SLOT = 1
_MEAN_SLOTS = {"rgb": 2, "audio": 3}
_FRAME_SLOTS = {"rgb": 4, "audio": 5}
_SLOTS = {"id": _ID_SLOT, "video_id": _ID_SLOT, "labels": _LABELS_SLOT}
_SLOTS |= {f"mean_{name}": slot for name, slot in _MEAN_SLOTS.items()} | _FRAME_SLOTS


def mask_crc(crc: Any) -> Any:
    """Return a CRC-32C in the form that TFRecord stores."""
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def _index_file(location: str) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray]:
    """Return the file's content, the same as a uint8 array, its `tfrecord.index_records`, and the slots' spans."""
    from pipeline.readers.features import tfrecord  # Numba is slow to import, and most commands read no record

    content = files.map_file(location)
    data = np.frombuffer(content, np.uint8)
    records = tfrecord.index_records(data)
    return content, data, records, tfrecord.find_spans(data, records, _SLOTS, min(_FRAME_SLOTS.values()))


def _verify_checksums(content: Any, records: np.ndarray, location: str) -> None:
    compute_crc = google_crc32c.value
    starts, ends, stored_payload_crcs, stored_length_crcs = records.T
    lengths, inverse = np.unique(ends - starts, return_inverse=True)
    length_crcs = np.array([compute_crc(struct.pack("<q", length)) for length in lengths], np.int64)[inverse]
    spans = zip(starts.tolist(), ends.tolist(), strict=True)
    payload_crcs = np.array([compute_crc(content[start:end]) for start, end in spans], np.int64)
    for start in starts[
        (mask_crc(length_crcs) != stored_length_crcs) | (mask_crc(payload_crcs) != stored_payload_crcs)
    ]:
        raise InputError(f"{location} is corrupt: the checksum at byte {start - 12:,} is wrong. Download it again.")
    if (end := ends[-1] + 4 if len(ends) else 0) != len(content):
        raise InputError(f"{location} is truncated after byte {end:,}, or is not a TFRecord file. Download it again.")


def scan_file(location: str) -> FileScan:
    """Return the file's ids and labels. This verifies every checksum, so `read_features` does not."""
    from pipeline.readers.features import tfrecord

    content, data, records, spans = _index_file(location)
    _verify_checksums(content, records, location)
    for index in np.flatnonzero(spans[:, _ID_SLOT, 0] == spans[:, _ID_SLOT, 1]):
        raise InputError(f"{location}: record {index} is not a YouTube-8M record with an id.")
    feature_dims = []
    for name, mean_slot in _MEAN_SLOTS.items():
        sizes = tfrecord.read_frame_sizes(data, spans[:, _FRAME_SLOTS[name]])
        sizes = np.where(sizes, sizes, np.diff(spans[:, mean_slot])[:, 0] // 4)
        feature_dims += [(name, int(size)) for size in np.unique(sizes)]
    id_spans = zip(*spans[:, _ID_SLOT].T.tolist(), strict=True)
    ids = pl.Series([content[start:end].decode(errors="replace") for start, end in id_spans], dtype=pl.String)
    labels, boundaries = tfrecord.read_integers(data, spans[:, _LABELS_SLOT])
    ground_truth = pl.Series(pa.LargeListArray.from_arrays(boundaries, labels))
    return FileScan(ids, records[:, 2].astype(np.uint64), feature_dims, ground_truth)


def read_features(location: str, offsets: np.ndarray, out: FeatureArrays, rows: np.ndarray) -> None:
    from pipeline.readers.features import tfrecord

    _, data, _, spans = _index_file(location)
    for name, values in out.items():
        tfrecord.read_means(data, spans[offsets, _MEAN_SLOTS[name]], spans[offsets, _FRAME_SLOTS[name]], values, rows)


class YouTube8MSource(FeatureSource):
    has_ground_truth = True
    file_description = ".tfrecord files"
    suffixes = (".tfrecord",)
    scan_file = staticmethod(scan_file)
    read_features = staticmethod(read_features)

    def read_samples(self, location: str, offsets: np.ndarray, feature_dims: dict[str, int]) -> dict[str, Samples]:
        """Return one sample per second of each frame-level record."""
        from pipeline.readers.features import tfrecord

        _, data, _, spans = _index_file(location)
        samples = {}
        for name, feature_dim in feature_dims.items():
            records, seconds, starts = tfrecord.index_frames(data, spans[offsets, _FRAME_SLOTS[name]], feature_dim).T
            if len(records):
                quantized = np.lib.stride_tricks.sliding_window_view(data, feature_dim)[starts]
                vectors = quantized * np.float32(4 / 255) + np.float32(4 / 512 - 2)
                times = np.stack([seconds, seconds + 1], axis=1).astype(np.float32)
                samples[name] = Samples(np.bincount(records, minlength=len(offsets)), times, vectors)
        return samples
