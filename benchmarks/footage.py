"""Generated H.264 files that cost about as much to decode as real ones: moving texture, B-frames, sparse keyframes."""

import os
import shutil
import subprocess
import sys
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import scipy.ndimage

from benchmarks.real import SHARED
from benchmarks.timing import SMOKE_SIZE

_SAMPLE_RATE = 44_100
# The arguments of `write_video` for each set of web videos, where they cannot be made from real clips.
_WEB_PROFILES = {
    "short-360p": {"width": 640, "height": 360, "seconds": 10},
    "short-1080p": {"width": 1920, "height": 1080, "seconds": 15, "segment": 5},
    "long-720p": {"width": 1280, "height": 720, "seconds": 60},
    "fixed-gop": {"width": 1280, "height": 720, "seconds": 60, "keyframe_seconds": 10},
}


def _encode_segment(path, width, height, fps, seconds, keyframe_seconds):
    generator = np.random.default_rng(0)
    layers = [
        scipy.ndimage.zoom(generator.random((height // s + 30, width // s + 30, 3)), (s, s, 1), order=1)
        for s in (40, 8)
    ]
    texture = (170 * layers[0][: height + 200, : width + 200] + 80 * layers[1][: height + 200, : width + 200]).astype(
        np.uint8
    )
    with av.open(str(path), "w") as file:
        options = {
            "preset": "veryfast",
            "g": str(keyframe_seconds * fps),
            "sc_threshold": "0",
            "b": str(int(0.09 * width * height * fps)),
        }
        video = file.add_stream("libx264", fps, options, width=width, height=height)
        audio = file.add_stream("aac", _SAMPLE_RATE)
        for index in range(round(seconds * fps)):
            top, left = (int(100 + 99 * np.sin(index / period)) for period in (23, 37))
            picture = texture[top : top + height, left : left + width].copy()
            picture[height // 3 : height // 2] = np.roll(picture[height // 3 : height // 2], 9 * index, axis=1)
            file.mux(video.encode(av.VideoFrame.from_ndarray(picture, "rgb24")))
        times = np.arange(round(seconds * _SAMPLE_RATE)) / _SAMPLE_RATE
        sound = 0.3 * np.sin(2000 * times + 80 * np.sin(3 * times)) + 0.05 * generator.standard_normal((2, len(times)))
        frame = av.AudioFrame.from_ndarray(sound.astype("f4"), "fltp", "stereo")
        frame.sample_rate = _SAMPLE_RATE
        file.mux([*video.encode(), *audio.encode(frame), *audio.encode()])


def write_video(path, width, height, seconds, fps=30, segment=10, keyframe_seconds=5):
    """Write a video. One that is longer than `segment` seconds repeats a single encoded segment."""
    if seconds <= segment:
        return _encode_segment(path, width, height, fps, seconds, keyframe_seconds)
    segment_path = path.with_name("piece.mp4")
    _encode_segment(segment_path, width, height, fps, segment, keyframe_seconds)
    with av.open(str(path), "w") as file, av.open(str(segment_path)) as template:
        streams = [file.add_stream_from_template(stream) for stream in template.streams]
        for repeat in range(seconds // segment):
            with av.open(str(segment_path)) as source:
                for packet in source.demux():
                    if packet.size and 0 <= packet.pts * packet.time_base < segment - Fraction(1, 40):
                        shift = int(repeat * segment / packet.time_base)
                        packet.pts = packet.pts + shift
                        packet.dts = packet.dts + shift
                        packet.stream = streams[packet.stream.index]
                        file.mux(packet)
    return segment_path.unlink()


def list_web_videos(output_directory, size):
    """Return the paths of each set of videos that are encoded as video sites serve them.

    The sets are the subdirectories of `web` in $WEBLY_BENCHMARK_OUTPUTS, or else in `output_directory`. If it does not
    exist, they are spliced from real clips; without those or the ffmpeg program, each set is one generated video.
    """
    if size <= SMOKE_SIZE:
        write_video(output_directory / "clip.mp4", 640, 360, 0.5)
        return {"short-360p": [output_directory / "clip.mp4"]}
    web_directory = Path(os.environ.get("WEBLY_BENCHMARK_OUTPUTS", output_directory)) / "web"
    script = SHARED / "bin/make-web-videos"
    if not web_directory.exists() and script.exists() and shutil.which("ffmpeg"):
        subprocess.run([sys.executable, script, web_directory, str(max(round(2 * size), 1))], check=True)
    if not web_directory.exists():
        for name, profile in _WEB_PROFILES.items():
            (web_directory / name).mkdir(parents=True)
            write_video(web_directory / name / "000.mp4", **profile)
    return {directory.name: sorted(directory.iterdir()) for directory in sorted(web_directory.iterdir())}


def create_linked_job(directory, original, count):
    """Return a job of `count` hard links to one file. Their ids differ, so each is decoded and encoded."""
    (directory / "videos").mkdir(parents=True)
    for number in range(count):
        os.link(original, directory / "videos" / f"{number}.mp4")
    (directory / "labels.csv").write_text("id,concept\n" + "".join(f"{n},c{n % 2}\n" for n in range(count)))
    (directory / "concepts.txt").write_text("c0\nc1\n")
    (directory / "job.yaml").write_text("videos: videos\nconcepts: concepts.txt\nlabels: labels.csv\n")
    return directory / "job.yaml"
