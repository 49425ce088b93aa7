"""Small jobs on disk: one of real video files, and one of a table of features."""

import contextlib
import json
import shutil
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import av
import numpy as np
import polars as pl
import psutil
from polars.testing import assert_frame_equal

import pipeline

ROOT = Path(__file__).parents[2]
WEBLY = [sys.executable, "-m", "pipeline"]
COLORS = ("red", "green", "blue")
VIDEO_JOB = """\
videos: videos
concepts: concepts.txt
truth: truth.csv
splits: splits.csv
shard_size: 6
features:
  rgb: {encoder: "encoders.py:load_color_encoder", frames: 1, precision: float32}
  audio: {encoder: "encoders.py:load_pitch_encoder", precision: float32}
  motion: false
"""


def write_clip(path, color_index, seed, sound=True, size=(64, 48)):
    """Write one second of a noisy color, with a tone whose pitch depends on the color."""
    generator = np.random.default_rng(seed)
    picture = (
        generator.integers(0, 90, (size[1], size[0], 3))
        + generator.integers(0, 40, 3)
        + 120 * np.eye(3, dtype=int)[color_index]
    )
    with av.open(str(path), "w") as file:
        video = file.add_stream("libx264", 5, width=size[0], height=size[1])
        audio = file.add_stream("aac", 16_000, layout="mono") if sound else None
        for _ in range(5):
            file.mux(video.encode(av.VideoFrame.from_ndarray(picture.astype(np.uint8), "rgb24")))
        file.mux(video.encode())
        if audio:
            tone = 0.4 * np.sin(2 * np.pi * (700 + 1000 * color_index) * np.arange(16_000) / 16_000)
            frame = av.AudioFrame.from_ndarray(
                (tone + generator.normal(0, 0.05, (1, 16_000))).astype("f4"), "fltp", "mono"
            )
            frame.sample_rate = 16_000
            file.mux([*audio.encode(frame), *audio.encode()])


def add_video(directory, number, seed=None, title=None):
    """Write a video and its sidecar as yt-dlp does. Every 7th title also names a wrong color; every 10th is silent."""
    stem = directory / "videos" / f"Clip é{number} [v{number:02d}]"
    color_index = number % 3
    write_clip(f"{stem}.mp4", color_index, number if seed is None else seed, sound=number % 10 != 9)
    title = title or f"A {COLORS[color_index]} wall" + f", not {COLORS[color_index - 1]}" * (number % 7 == 0)
    Path(f"{stem}.info.json").write_text(json.dumps({"id": f"v{number:02d}", "title": title, "uploader": f"u{number}"}))
    return Path(f"{stem}.mp4")


def create_video_project(directory, videos=36):
    (directory / "videos").mkdir(parents=True)
    for number in range(videos):
        add_video(directory, number)
    shutil.copy(Path(__file__).with_name("encoders.py"), directory)
    (directory / "concepts.txt").write_text("\n".join(COLORS))
    (directory / "truth.csv").write_text("id,concept\n" + "".join(f"v{n:02d},{COLORS[n % 3]}\n" for n in range(videos)))
    (directory / "splits.csv").write_text("id,split\n" + "".join(f"v{n:02d},test\n" for n in range(3, videos, 4)))
    (directory / "job.yaml").write_text(VIDEO_JOB)
    return directory / "job.yaml"


def pop_encoded_counts(directory):
    """Return the number of items that each encoder has processed since the last call."""
    logs = {name: directory / f"{name}.log" for name in ("rgb", "audio")}
    counts = {name: len(log.read_text()) if log.exists() else 0 for name, log in logs.items()}
    for log in logs.values():
        log.unlink(missing_ok=True)
    return counts


ANIMALS = ("cat", "dog", "horse", "zebra")


def generate_items(count, seed=0, start=0, shift=0.0):
    """Return a table of videos with two modalities and a title. A fifth of the titles also name a wrong animal."""
    generator = np.random.default_rng(seed)
    prototypes = np.random.default_rng(99).standard_normal((4, 24))
    indices = np.arange(start, start + count)
    x = (prototypes[indices % 4] + generator.standard_normal((count, 24)) + shift * prototypes[0][::-1]).astype(
        np.float32
    )
    suffixes = [f" and a {ANIMALS[(n + 1) % 4]} toy" * (generator.random() < 0.2) for n in indices]
    titles = [f"My {ANIMALS[n % 4]} at home{suffix}" for n, suffix in zip(indices, suffixes, strict=True)]
    columns = {"id": [f"i{n}" for n in indices], "title": titles, "split": np.where(indices % 5 == 0, "test", "train")}
    return pl.DataFrame(columns | {"look": x[:, :16], "sound": x[:, 16:]})


def create_table_project(directory, table, extra_settings=""):
    directory.mkdir(parents=True, exist_ok=True)
    table.write_parquet(directory / "items.parquet")
    (directory / "concepts.txt").write_text("\n".join(ANIMALS))
    (directory / "truth.csv").write_text(
        "id,concept\n" + "".join(f"{i},{ANIMALS[int(i[1:]) % 4]}\n" for i in table["id"])
    )
    settings = (
        "table: items.parquet\nconcepts: concepts.txt\ntruth: truth.csv\nshard_size: 50\nfeatures: {text: false}\n"
    )
    (directory / "job.yaml").write_text(settings + extra_settings)
    return directory / "job.yaml"


def get_computed_counts(result):
    return {stage: counts["computed"] for stage, counts in result["stages"].items() if counts["computed"]}


def get_stage_counts(result, stage):
    return tuple(result["stages"][stage][name] for name in ("computed", "reused", "failed"))


def export_table(job, export_kind, *overrides, **options):
    """Return an export, sorted so that its order does not depend on the shards."""
    file = Path(job).parent / "exported.parquet"
    pipeline.export(job, export_kind, file, *overrides, **options)
    table = pl.read_parquet(file)
    return table.sort(name for name in ("id", "concept") if name in table.columns)


def run_webly(*arguments, **options):
    return subprocess.run([*WEBLY, *map(str, arguments)], capture_output=True, text=True, **options)


def assert_tables_close(actual, expected):
    """Assert equality up to rounding, which depends on the thread count and on the composition of batches."""
    assert_frame_equal(actual, expected, rel_tol=1e-5, abs_tol=1e-5)


def find_ray_processes(title, parent_pid=None):
    """Return the descendants of `parent_pid`, by default this process, whose process title contains `title`."""
    processes = []
    with contextlib.suppress(psutil.NoSuchProcess):
        for process in psutil.Process(parent_pid).children(recursive=True):
            processes += [process] * (title in "".join((process.as_dict(["cmdline"])["cmdline"] or [])[:1]))
    return processes


def wait_until(condition, timeout=300):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"the condition was not met within {timeout} s"
        time.sleep(0.05)
    return result


def list_cluster_state(address, token, entity_kind):
    """Return a cluster's nodes, actors or tasks from its dashboard."""
    request = urllib.request.Request(f"{address}/api/v0/{entity_kind}?detail=1&limit=1000")
    request.add_header("Authorization", f"Bearer {token}")
    with urllib.request.urlopen(request) as response:
        return json.load(response)["data"]["result"]["result"]
