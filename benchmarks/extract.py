"""CPU seconds per video of default extraction, with all three modalities, against zero-shot extraction.

Each side has one thread, as in a pool with a worker per core. The sides alternate by video, and loading is not timed.
"""

import contextlib
import time

import numpy as np
import psutil
import torch

from benchmarks import footage, real, zero_shot
from benchmarks.timing import SMOKE_SIZE
from pipeline.config.presets import get_latest_defaults
from pipeline.config.settings import DECODE_TIMEOUT_SECONDS
from pipeline.encoders.settings import EncoderSettings
from pipeline.encoders.spec import EncoderSpec
from pipeline.features.extraction.calibration import prepare_encoder
from pipeline.features.extraction.operators import Extractor, VideoRecord

_WARM_UP_VIDEO_COUNT = 2  # on which a worker compares its precision with float32


def _create_default_spec(modality):
    settings = EncoderSettings(**get_latest_defaults()["default"][modality])
    return EncoderSpec.from_metadata(
        settings, prepare_encoder("pyav", DECODE_TIMEOUT_SECONDS, (modality, settings, []))[1]
    )


def _get_cpu_seconds():
    """Return the CPU time of this process and of its decoder."""
    return time.process_time() + sum(sum(child.cpu_times()[:4]) for child in psutil.Process().children(True))


def _compare_extractions(extract_video, encode_frames, paths):
    durations = []  # (videos, 2)
    precisions = set()
    for path in paths:
        start = _get_cpu_seconds()
        precisions.update(extract_video(path).precisions.values())
        middle = _get_cpu_seconds()
        encode_frames(zero_shot.decode_frames(path))
        durations.append((middle - start, _get_cpu_seconds() - middle))
    seconds, baseline_seconds = np.mean(durations, axis=0)
    result = {"ratio": baseline_seconds / seconds, "seconds": seconds, "baseline_seconds": baseline_seconds}
    return result | {"precisions": sorted(precisions)}


def _list_real_clips(name, count):
    paths = sorted((real.DATA / name / "videos").iterdir())
    return paths[:: max(len(paths) // count, 1)][:count]


def run_benchmark(output_directory, size):
    torch.set_num_threads(1)
    is_smoke_run = size <= SMOKE_SIZE
    video_sets = footage.list_web_videos(output_directory, size)
    if real.DATA.exists() and not is_smoke_run:
        video_sets |= {name: _list_real_clips(name, max(round(8 * size), 1)) for name in ("ucf", "msrvtt")}
    modalities = ["audio"] if is_smoke_run else ["rgb", "motion", "audio"]
    specs = {modality: _create_default_spec(modality) for modality in modalities}
    encode_frames = len if is_smoke_run else zero_shot.load_frame_encoder()
    with contextlib.closing(Extractor(specs, "pyav", DECODE_TIMEOUT_SECONDS)) as extractor:

        def extract_video(path):
            [video] = extractor([VideoRecord(str(path), modalities)])
            if video.failure:
                raise SystemExit(f"Extraction of {path} failed: {video.reason}")
            return video

        for path in (video_sets["short-360p"] * _WARM_UP_VIDEO_COUNT)[:_WARM_UP_VIDEO_COUNT]:
            encode_frames(zero_shot.decode_frames(extract_video(path).location)[:1])
        results = {
            name: _compare_extractions(extract_video, encode_frames, paths) for name, paths in video_sets.items()
        }
    worst_ratio = min(result["ratio"] for result in results.values())
    return {"ratio": worst_ratio, "instruction_set": torch.backends.cpu.get_cpu_capability()} | results
