"""Orientation, color tags and container variants. The ffmpeg command is the reference."""

import io
import subprocess

import av
import numpy as np
import pytest

from pipeline.media.decode import decode_video
from pipeline.media.excerpts import render_excerpt
from pipeline.media.reader import IoTimer
from pipeline.media.sampling import Excerpt, Pictures

SIDE = 128
PICTURES = {"rgb": Pictures(1, SIDE, SIDE, (SIDE, SIDE))}


def write_video(path, degrees=0, hflip=False, frame_count=3):
    """Write a video whose four quadrants have different colors."""
    colors = np.array([[[200, 30, 30], [30, 200, 30]], [[30, 30, 200], [220, 220, 220]]], np.uint8)
    pixels = colors.repeat(SIDE // 2, 0).repeat(SIDE // 2, 1)
    with av.open(str(path), "w") as output:
        stream = output.add_stream("libx264", 5, width=SIDE, height=SIDE, options={"g": "5"})
        stream.set_display_rotation(degrees, hflip=hflip)
        for _ in range(frame_count):
            output.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        output.mux(stream.encode())
    return str(path)


def render_first_frame(path):
    command = ["ffmpeg", "-v", "error", "-i", path, "-frames:v", "1", "-f", "rawvideo", "-pix_fmt", "rgb24", "-"]
    pixels = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout
    return np.frombuffer(pixels, np.uint8).reshape(SIDE, SIDE, 3)


def assert_same_quadrants(actual, expected):
    centers = np.s_[SIDE // 4 :: SIDE // 2, SIDE // 4 :: SIDE // 2]
    np.testing.assert_allclose(actual[centers].astype(int), expected[centers].astype(int), atol=6)


@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
@pytest.mark.parametrize("hflip", [False, True])
def test_frames_and_clips_are_oriented_as_players_display_them(tmp_path, degrees, hflip):
    path = write_video(tmp_path / "video.mp4", degrees, hflip)
    expected = render_first_frame(path)
    for decoder in ("pyav", "decord"):
        assert_same_quadrants(decode_video(path, PICTURES, decoder).samples["rgb"][0, 0], expected)
    for stream_copy in (False, True):
        clip = render_excerpt(Excerpt(path, None, None, SIDE, is_preview=False, stream_copy=stream_copy), IoTimer())
        (tmp_path / "clip.mp4").write_bytes(clip)
        assert_same_quadrants(render_first_frame(tmp_path / "clip.mp4"), expected)


def test_an_encoded_clip_is_tagged_as_limited_range_bt709(tmp_path):
    clip = render_excerpt(Excerpt(write_video(tmp_path / "video.mp4"), 0, 0.4, SIDE), IoTimer())
    with av.open(io.BytesIO(clip)) as media:
        frame = next(media.decode(video=0))
    assert (frame.colorspace, frame.color_primaries, frame.color_trc, frame.color_range) == (1, 1, 1, 1)


def test_a_live_flv_recording_is_decoded(tmp_path):
    path = tmp_path / "live.flv"
    write_video(path, frame_count=20)
    content = bytearray(path.read_bytes())
    content[49:59] = b"NGINX RTMP"  # FFmpeg probes this offset, which is inside the onMetaData tag
    path.write_bytes(content)
    with av.open(str(path)) as media:
        assert media.format.name == "live_flv"
    decoded = decode_video(str(path), {"rgb": Pictures(4, SIDE, SIDE, (SIDE, SIDE))})
    assert len(decoded.samples["rgb"]) == 4
    assert decoded.times["rgb"][-1, 1] == pytest.approx(4, abs=0.3)
