"""Generated data of YouTube-8M's shape: 1,024 + 128 values per video, and learnable long-tailed labels.

Concepts form families with a shared prototype, so a concept's hardest negatives are its siblings. A video has a few
concepts of one family, each at a random signal strength, under anisotropic noise.
"""

import functools
import os
import struct
from dataclasses import dataclass

import google_crc32c
import numpy as np

from pipeline.readers.features.youtube8m import mask_crc

CONCEPT_COUNT = int(os.environ.get("WEBLY_BENCHMARK_CONCEPTS", 4716))
RGB_DIM = 1024
AUDIO_DIM = 128
TEXT_DIM = 384
_FAMILY_COUNT = 120
_VIDEOS_PER_FILE = 5000


@dataclass
class Videos:
    content: np.ndarray  # (videos, RGB_DIM + AUDIO_DIM)
    true: np.ndarray  # (pairs, 2) of row and concept
    noisy: np.ndarray  # 85% of the true pairs, and 30% false pairs
    confidence: np.ndarray


@functools.cache
def _create_distribution():
    generator = np.random.default_rng(0)
    width = RGB_DIM + AUDIO_DIM
    families = generator.standard_normal((_FAMILY_COUNT, width), np.float32)
    prototypes = generator.standard_normal((CONCEPT_COUNT, width), np.float32)
    frequency = 1 / (np.arange(CONCEPT_COUNT) + 5) ** 1.1
    noise_scale = np.concatenate([(1 + np.arange(size) / 40) ** -0.4 for size in (RGB_DIM, AUDIO_DIM)]).astype(
        np.float32
    )
    return families, prototypes, frequency / frequency.sum(), noise_scale


def generate_videos(count, seed):
    (families, prototypes, frequency, noise_scale) = _create_distribution()
    generator = np.random.default_rng([1, seed])
    first = generator.choice(CONCEPT_COUNT, count, p=frequency)
    content = (
        generator.standard_normal((count, RGB_DIM + AUDIO_DIM), np.float32) + 0.25 * families[first % _FAMILY_COUNT]
    )
    pairs = [np.column_stack([np.arange(count), first])]
    for probability in (0.8, 0.6, 0.4):
        rows = np.flatnonzero(generator.random(count) < probability)
        sibling = (
            generator.choice(CONCEPT_COUNT, len(rows), p=frequency) // _FAMILY_COUNT * _FAMILY_COUNT
            + first[rows] % _FAMILY_COUNT
        )
        pairs.append(np.column_stack([rows, sibling])[sibling < CONCEPT_COUNT])
    true = np.unique(np.vstack(pairs), axis=0)
    rank_in_video = np.arange(len(true)) - true[:, 0].searchsorted(true[:, 0])
    for rows, concepts in (true[rank_in_video == rank].T for rank in range(4)):
        content[rows] += generator.gamma(4, 0.05, (len(rows), 1)).astype(np.float32) * prototypes[concepts]
    recalled = true[generator.random(len(true)) < 0.85]
    false = np.column_stack(
        [
            generator.integers(count, size=len(recalled) * 3 // 7),
            generator.choice(recalled[:, 1], len(recalled) * 3 // 7),
        ]
    )
    confidence = 1 + np.concatenate([generator.poisson(0.9, len(recalled)), generator.poisson(0.4, len(false))])
    noisy, indices = np.unique(np.vstack([recalled, false]), axis=0, return_index=True)
    return Videos(np.clip(content * noise_scale, -2, 2), true, noisy, confidence[indices].astype(np.float32))


def generate_text_features(videos):
    """Return a third modality, which is about as informative as the content."""
    generator = np.random.default_rng(2)
    text = generator.standard_normal((len(videos.content), TEXT_DIM), np.float32)
    np.add.at(text, videos.true[:, 0], 0.3 * _create_distribution()[1][videos.true[:, 1], :TEXT_DIM])
    return text


def _encode_varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _encode_varint(number >> 7)


def _encode_field(number, content):
    return bytes([number << 3 | 2]) + _encode_varint(len(content)) + content


def encode_record(name, labels, rgb, audio):
    """Return one video-level record in the format of the 2018 release."""
    features = {b"id": (1, name.encode()), b"labels": (3, b"".join(map(_encode_varint, labels)))}
    features |= {b"mean_rgb": (2, rgb.astype("<f4").tobytes()), b"mean_audio": (2, audio.astype("<f4").tobytes())}
    entries = (
        _encode_field(1, key) + _encode_field(2, _encode_field(kind, _encode_field(1, value)))
        for key, (kind, value) in features.items()
    )
    payload = _encode_field(1, b"".join(_encode_field(1, entry) for entry in entries))
    parts = struct.pack("<Q", len(payload)), payload
    return b"".join(part + struct.pack("<I", mask_crc(google_crc32c.value(part))) for part in parts)


def generate_chunks(count):
    return [
        (number, min(_VIDEOS_PER_FILE, count - start)) for number, start in enumerate(range(0, count, _VIDEOS_PER_FILE))
    ]


def _write_file(directory, chunk):
    number, count = chunk
    videos = generate_videos(count, number)
    labels = np.split(videos.true[:, 1], videos.true[:, 0].searchsorted(np.arange(1, count)))
    rows = zip(labels, videos.content, strict=True)
    content = b"".join(
        encode_record(f"{number}-{row}", video_labels.tolist(), x[:RGB_DIM], x[RGB_DIM:])
        for row, (video_labels, x) in enumerate(rows)
    )
    (directory / "records" / f"{number:05d}.tfrecord").write_bytes(content)
    noisy = zip(videos.noisy.tolist(), videos.confidence.tolist(), strict=True)
    (directory / f"{number}.part").write_text("".join(f"{number}-{row},c{c},{value:g}\n" for (row, c), value in noisy))


def write_job(directory, training_count, test_count):
    """Write TFRecords, noisy labels and a job file. The last files hold the test videos."""
    from benchmarks.timing import time_on_all_cores

    (directory / "records").mkdir(parents=True)
    files = generate_chunks(training_count) + [
        (number + 100_000, count) for number, count in generate_chunks(test_count)
    ]
    time_on_all_cores(functools.partial(_write_file, directory), files)
    with open(directory / "labels.csv", "w") as labels, open(directory / "splits.csv", "w") as splits:
        labels.write("id,concept,confidence\n")
        splits.write("id,split\n")
        for number, count in files:
            labels.write((directory / f"{number}.part").read_text())
            (directory / f"{number}.part").unlink()
            splits.writelines(f"{number}-{row},test\n" for row in range(count * (number >= 100_000)))
    (directory / "vocabulary.csv").write_text(
        "Index,Name\n" + "".join(f"{index},c{index}\n" for index in range(CONCEPT_COUNT))
    )
    settings = "youtube8m: records\nconcepts: vocabulary.csv\nlabels: labels.csv\nsplits: splits.csv\ntruth: records\n"
    (directory / "job.yaml").write_text(settings)
    return directory / "job.yaml"
