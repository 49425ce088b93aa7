"""Compiled passes over a TFRecord file of TensorFlow's Example or SequenceExample messages.

A general protobuf parser takes longer to create one record's Python objects than this takes to copy its features.
Every field that leads to a value is length-delimited. A span is a (start, end) in `data`, the file's bytes.
"""

import numba
import numpy as np

_compile = numba.njit(cache=True, nogil=True)
# For functions that allocate nothing, where counting references to `data` would take most of the time.
_compile_without_refcounts = numba.njit(cache=True, nogil=True, _nrt=False)


@_compile_without_refcounts
def _read_unsigned(data: np.ndarray, offset: int, size: int) -> int:
    value = 0
    for index in range(size):
        value |= np.int64(data[offset + index]) << 8 * index  # type: ignore[assignment]
    return value


@_compile
def index_records(data: np.ndarray) -> np.ndarray:
    """Return (record_count, 4): each complete payload's start, end and checksum, and the checksum of its length."""
    records = [(0, 0, 0, 0)][:0]  # an empty list whose type Numba can infer
    offset = 0
    while offset + 16 <= len(data):
        length = _read_unsigned(data, offset, 8)
        if length < 0 or length > len(data) - offset - 16:
            break
        end = offset + 12 + length
        records.append((offset + 12, end, _read_unsigned(data, end, 4), _read_unsigned(data, offset + 8, 4)))
        offset = end + 4
    return np.array(records, np.int64).reshape(-1, 4)


@_compile_without_refcounts
def _read_varint(data: np.ndarray, offset: int, end: int) -> tuple[int, int]:
    """Return the value at `offset`, and the offset after it."""
    value = shift = 0
    while offset < end and shift < 56:
        value |= (np.int64(data[offset]) & 127) << shift  # type: ignore[assignment]
        offset += 1
        shift += 7
        if data[offset - 1] < 128:
            break
    return value, offset


@_compile_without_refcounts
def _read_field(data: np.ndarray, offset: int, end: int) -> tuple[int, int, int]:
    """Return the number and the span of the field at `offset`, or (0, end, end) if it is malformed."""
    tag, offset = _read_varint(data, offset, end)
    length, offset = _read_varint(data, offset, end)
    return (tag >> 3, offset, offset + length) if tag & 7 == 2 and offset + length <= end else (0, end, end)


@_compile_without_refcounts
def _find_value(data: np.ndarray, start: int, end: int) -> tuple[int, int]:
    """Return the span of a Feature's packed numbers, or of its first byte string."""
    _, start, end = _read_field(data, start, end)
    _, start, end = _read_field(data, start, end)
    return start, end


@_compile_without_refcounts
def _matches_key(data: np.ndarray, start: int, end: int, keys: np.ndarray, key_index: int) -> bool:
    is_equal = end - start == keys[key_index, 0]
    for index in range(end - start if is_equal else 0):
        is_equal &= data[start + index] == keys[key_index, 1 + index]
    return is_equal


@_compile
def _find_spans(
    data: np.ndarray, records: np.ndarray, keys: np.ndarray, slots: np.ndarray, first_sequence_slot: int
) -> np.ndarray:
    spans = np.zeros((len(records), slots.max() + 1, 2), np.int64)
    for record in range(len(records)):
        offset, end = records[record, 0], records[record, 1]
        while offset < end:
            field_number, entry, offset = _read_field(data, offset, end)
            is_sequence = field_number == 2  # field 1 holds the features
            while entry < offset:
                _, start, entry = _read_field(data, entry, offset)
                _, key_start, key_end = _read_field(data, start, entry)
                _, start, stop = _read_field(data, key_end, entry)
                for key_index, slot in enumerate(slots):
                    is_same_type = is_sequence == (slot >= first_sequence_slot)
                    if is_same_type and _matches_key(data, key_start, key_end, keys, key_index):
                        span = (start, stop) if is_sequence else _find_value(data, start, stop)
                        spans[record, slot, 0], spans[record, slot, 1] = span
    return spans


def find_spans(data: np.ndarray, records: np.ndarray, slots: dict[str, int], first_sequence_slot: int) -> np.ndarray:
    """Return the (record_count, slot_count, 2) spans of the keys in `slots`. A missing key has an empty span."""
    keys = np.array([[len(key), *key.encode().ljust(16)] for key in slots], np.int64)
    return _find_spans(data, records, keys, np.array(list(slots.values())), first_sequence_slot)


@_compile
def read_integers(data: np.ndarray, spans: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the packed integers of all `spans`, and the (span_count + 1,) offsets that delimit each span's."""
    values = np.empty((spans[:, 1] - spans[:, 0]).sum(), np.int32)
    boundaries = np.zeros(len(spans) + 1, np.int64)
    count = 0
    for record in range(len(spans)):
        offset, end = spans[record]
        while offset < end:
            values[count], offset = _read_varint(data, offset, end)
            count += 1
        boundaries[record + 1] = count
    return values[:count], boundaries


@_compile
def read_frame_sizes(data: np.ndarray, sequences: np.ndarray) -> np.ndarray:
    """Return the number of bytes in each sequence's first frame."""
    sizes = np.zeros(len(sequences), np.int64)
    for record in range(len(sequences)):
        _, start, end = _read_field(data, sequences[record, 0], sequences[record, 1])
        start, end = _find_value(data, start, end)
        sizes[record] = end - start
    return sizes


@_compile
def read_means(data: np.ndarray, means: np.ndarray, sequences: np.ndarray, out: np.ndarray, rows: np.ndarray) -> None:
    """Fill the zeroed `rows` of `out` with each record's mean dequantized frame, or else with its stored mean."""
    feature_dim = out.shape[1]
    for record in range(len(means)):
        offset, end = sequences[record]
        row = out[rows[record]]
        frame_count = 0
        while offset < end:
            _, start, offset = _read_field(data, offset, end)
            start, stop = _find_value(data, start, offset)
            if stop - start == feature_dim:
                row += data[start:stop]
                frame_count += 1
        if frame_count and row.any():  # the official extractor writes zero bytes if there is no audio
            row[:] = row / frame_count * (4 / 255) + (4 / 512 - 2)
        elif not frame_count and means[record, 1] - means[record, 0] == 4 * feature_dim:
            target = row.view(np.uint8)
            source = data[means[record, 0] : means[record, 1]]
            for index in range(4 * feature_dim):
                target[index] = source[index]


@_compile
def index_frames(data: np.ndarray, sequences: np.ndarray, feature_dim: int) -> np.ndarray:
    """Return (frame_count, 3): the record, the second and the offset in `data` of each frame that is not all zeros."""
    frames = np.empty(((sequences[:, 1] - sequences[:, 0]).sum() // feature_dim, 3), np.int64)
    count = 0
    for record in range(len(sequences)):
        offset, end = sequences[record]
        second = 0
        while offset < end:
            _, start, offset = _read_field(data, offset, end)
            start, stop = _find_value(data, start, offset)
            if stop - start == feature_dim and data[start:stop].any():
                frames[count] = record, second, start
                count += 1
            second += 1
    return frames[:count]
