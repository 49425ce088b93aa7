"""A compiled tokenizer that maps texts to integer ids, so that Python processes each distinct token only once."""

from dataclasses import dataclass

import numba
import numpy as np
import polars as pl
import pyarrow as pa

from pipeline.labeling.words import clean_texts

_NUMBER_SIGN = ord("#")
_PLUS_SIGN = ord("+")
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # of the token hash
# Maps a byte to its lowercase form, or to 0 if it is a separator. `split_words` splits non-ASCII tokens further.
_LOWERCASE_TABLE = np.array([ord(chr(b).lower()) * chr(b).isalnum() if b < 128 else b for b in range(256)], np.uint8)


@dataclass(frozen=True)
class Tokens:
    vocabulary: list[str]
    ids: np.ndarray  # (tokens,) indices into the vocabulary
    offsets: np.ndarray  # (texts + 1,) text i is ids[offsets[i]:offsets[i + 1]]


def tokenize_texts(texts: pl.Series) -> Tokens:
    array = clean_texts(texts).rechunk().to_arrow().cast(pa.large_string())
    _, offset_buffer, data_buffer = array.buffers()
    data = np.frombuffer(data_buffer or b"", np.uint8)
    byte_offsets = np.frombuffer(offset_buffer, np.int64)[array.offset : array.offset + len(array) + 1]
    slot_count = 1 << 17
    while True:
        ids, offsets, vocabulary, is_complete = _scan_tokens(data, byte_offsets, _LOWERCASE_TABLE, slot_count)
        if is_complete:
            return Tokens(vocabulary.tobytes().decode().split(" ")[:-1], ids, offsets)
        slot_count *= 4


@numba.njit(cache=True, nogil=True)
def _find_slot(hashes: np.ndarray, value: np.uint64) -> np.uint64:
    """Return the slot of `value` in an open-addressing hash table, or the empty slot to insert it into."""
    mask = np.uint64(len(hashes) - 1)
    slot = (value >> np.uint64(36)) & mask
    while hashes[slot] != value and hashes[slot] != 0:
        slot = (slot + np.uint64(1)) & mask
    return slot


@numba.njit(cache=True, nogil=True, inline="always")
def _is_hashtag(before: int, after: int) -> bool:
    """Return whether a # between two lowercase bytes starts a token. This keeps `#a#b#c` out of the vocabulary."""
    return 97 <= after <= 122 or (before >= 128 and after >= 128)


@numba.njit(cache=True, nogil=True)
def _scan_tokens(data: np.ndarray, byte_offsets: np.ndarray, lowercase: np.ndarray, slot_count: int) -> tuple:
    """Return token ids, their offsets by text, the space-separated vocabulary, and whether `slot_count` sufficed.

    Tokens are identified by a 64-bit hash.
    """
    hashes = np.zeros(slot_count, np.uint64)
    slot_ids = np.empty(slot_count, np.int32)
    ids = np.empty(len(data) // 2 + len(byte_offsets), np.int32)
    offsets = np.zeros(len(byte_offsets), np.int64)
    vocabulary = np.empty(2 * len(data) + 1, np.uint8)
    token_count = unique_count = byte_count = 0
    one = np.uint64(1)  # unsigned indices avoid Numba's check for negative ones
    for text in range(len(byte_offsets) - 1):
        index = np.uint64(byte_offsets[text])
        end = np.uint64(byte_offsets[text + 1])
        while index < end:
            is_hashtag = data[index] == _NUMBER_SIGN and index + one < end and lowercase[data[index + one]] != 0
            if not is_hashtag and lowercase[data[index]] == 0:
                index += one
                continue
            start = index
            # Only the first letter is case-insensitive, because a later capital may be a word boundary.
            value = (np.uint64(0xCBF29CE484222325) ^ np.uint64(lowercase[data[index]])) * _MULTIPLIER
            index += one
            while True:
                while index < end and lowercase[data[index]] != 0:
                    value = (value ^ np.uint64(data[index])) * _MULTIPLIER
                    index += one
                # The signs of C++ and C# stay in the token, and `split_words` interprets them.
                if index == end or (data[index] != _PLUS_SIGN and data[index] != _NUMBER_SIGN):
                    break
                if data[index] == _NUMBER_SIGN and index + one < end:  # noqa: SIM102
                    if _is_hashtag(lowercase[data[index - one]], lowercase[data[index + one]]):
                        break
                value = (value ^ np.uint64(data[index])) * _MULTIPLIER
                index += one
            value = (value << one) | one
            slot = _find_slot(hashes, value)
            if hashes[slot] == 0:
                if 2 * unique_count >= slot_count:
                    return ids, offsets, vocabulary, False
                hashes[slot] = value
                slot_ids[slot] = unique_count
                unique_count += 1
                for byte in data[start:index]:
                    vocabulary[byte_count] = byte
                    byte_count += 1
                vocabulary[byte_count] = 32
                byte_count += 1
            ids[token_count] = slot_ids[slot]
            token_count += 1
        offsets[text + 1] = token_count
    return ids[:token_count], offsets, vocabulary[:byte_count], True
