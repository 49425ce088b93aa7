"""Default sampling of videos that are expensive to decode."""

import dataclasses

import av
import numpy as np
import pytest
from av.video.frame import PictureType

from pipeline.media import frames, keyframe_sampling
from pipeline.media.decode import decode_video
from pipeline.media.sample_counts import count_kept_frames
from pipeline.media.sampling import Pictures

FRAME_RATE = 30
RGB = Pictures(None, 36, 64, (36, 64), keyframes_first=True)
MOTION = dataclasses.replace(RGB, length=8, step=0.2)


def write_video(path, seconds, keyframe_seconds, size=(640, 360), black_seconds=0.0, cut_indices=()):
    """Write a video in which each frame's top half encodes its index in 12 bars, and the bottom half is a texture."""
    width, height = size
    texture = np.random.default_rng(0).integers(0, 256, (height // 2, width), np.uint8)
    options = {"preset": "superfast", "x264-params": f"keyint={keyframe_seconds * FRAME_RATE}:scenecut=0:b-adapt=0"}
    options["forced-idr"] = "1"
    with av.open(str(path), "w") as file:
        stream = file.add_stream("libx264", FRAME_RATE, options, width=width, height=height)
        for index in range(seconds * FRAME_RATE):
            bars = (255 * (index >> np.arange(width) * 12 // width & 1)).astype(np.uint8)
            picture = np.vstack([np.tile(bars, (height // 2, 1)), texture]) * (index >= black_seconds * FRAME_RATE)
            frame = av.VideoFrame.from_ndarray(picture, "gray")
            frame.pict_type = PictureType.I if index in cut_indices else PictureType.NONE
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
    return str(path)


def read_index(frame):
    return sum(1 << bit for bit in range(12) if frame[8, int((bit + 0.5) * 64 / 12)].mean() > 128)


def read_seconds(decoded):
    return np.array([read_index(sample[0]) for sample in decoded.samples["rgb"]]) / FRAME_RATE


@pytest.fixture
def high_resolution(monkeypatch):
    """Lower the pixel budget, so that 360p is sampled as 720p is."""
    monkeypatch.setattr(keyframe_sampling, "_CHEAP_PIXELS_PER_SAMPLE", 1.25e6)


@pytest.fixture
def decoded_frames(monkeypatch):
    """Return a list that gains one item for each frame that the codec produces."""
    produced = []

    def decode_packet(*arguments, original=frames._decode_packet):
        result = original(*arguments)
        produced.extend([None] * len(result))
        return result

    monkeypatch.setattr(frames, "_decode_packet", decode_packet)
    return produced


def test_dense_keyframes_are_the_only_frames_decoded(tmp_path, decoded_frames, high_resolution):
    decoded = decode_video(write_video(tmp_path / "a.mp4", 30, 3), {"rgb": RGB})
    seconds = read_seconds(decoded)
    intervals = decoded.times["rgb"]
    assert len(decoded_frames) == 10 and len(seconds) == 6 and not (seconds % 3).any()
    assert (intervals[:, 0] <= seconds + 0.01).all() and (seconds < intervals[:, 1]).all()
    np.testing.assert_allclose([intervals[0, 0], *intervals[:, 1]], [*intervals[:, 0], 30], atol=0.1)


@pytest.mark.parametrize("keyframe_seconds", [10, 30])
def test_sparse_keyframes_are_filled_in(tmp_path, decoded_frames, high_resolution, keyframe_seconds):
    seconds = read_seconds(decode_video(write_video(tmp_path / "a.mp4", 30, keyframe_seconds), {"rgb": RGB}))
    np.testing.assert_allclose(seconds, np.arange(0, 30, 5), atol=0.2)
    assert len(decoded_frames) < 30 * FRAME_RATE / 3


@pytest.mark.parametrize("name", ["a.mp4", "a.flv"])
def test_a_shot_is_sampled_if_another_keyframe_just_precedes_it(tmp_path, high_resolution, name):
    decoded = decode_video(write_video(tmp_path / name, 10, 4, cut_indices=(95, 110, 200)), {"rgb": RGB})
    assert [read_index(sample[0]) for sample in decoded.samples["rgb"]][:3] == [0, 110, 200]


def test_a_shot_of_low_resolution_is_sampled_after_its_first_frame(tmp_path):
    decoded = decode_video(write_video(tmp_path / "a.mp4", 8, 2), {"rgb": RGB})
    np.testing.assert_allclose(read_seconds(decoded), [0.4, 2.4, 4.4, 6.4], atol=0.15)
    np.testing.assert_allclose(decoded.times["rgb"][:, 0], [0, 2, 4, 6], atol=0.01)


def test_a_cut_that_is_too_early_for_a_keyframe_is_sampled(tmp_path):
    textures = np.random.default_rng(0).integers(0, 50, (2, 360, 640), np.uint8)
    with av.open(path := str(tmp_path / "a.mp4"), "w") as file:
        stream = file.add_stream("libx264", FRAME_RATE, {"preset": "superfast", "g": "150"}, width=640, height=360)
        for index in range(10 * FRAME_RATE):
            picture = textures[0] if index < 159 else textures[1] + 200  # 0.3 s after the second keyframe
            file.mux(stream.encode(av.VideoFrame.from_ndarray(picture, "gray")))
        file.mux(stream.encode())
    decoded = decode_video(path, {"rgb": RGB})
    is_second_shot = np.array([frame.mean() > 128 for frame in decoded.samples["rgb"]])
    assert decoded.times["rgb"][is_second_shot][0, 0] == pytest.approx(5.3, abs=0.01)
    assert decoded.times["rgb"][~is_second_shot][-1, 1] == pytest.approx(5.3, abs=0.01)


def test_a_short_video_keeps_fewer_frames_unless_its_stored_sampling_predates_that(tmp_path):
    path = write_video(tmp_path / "a.mp4", 10, 5, size=(128, 72))
    assert len(decode_video(path, {"rgb": RGB}).times["rgb"]) == 4
    intervals = decode_video(path, {"rgb": dataclasses.replace(RGB, min_kept_frames=2)}).times["rgb"]
    np.testing.assert_allclose(intervals, [[0, 5], [5, 10]], atol=0.1)
    assert [count_kept_frames(seconds, 2) for seconds in (1, 10.1, 11, 16, 22, 56)] == [2, 2, 3, 4, 4, 11]


def test_a_black_first_keyframe_is_not_sampled(tmp_path, high_resolution):
    assert (
        0.5 < read_seconds(decode_video(write_video(tmp_path / "a.mp4", 12, 3, black_seconds=0.5), {"rgb": RGB}))[0] < 3
    )


def test_a_clip_keeps_its_step_and_does_not_depend_on_other_modalities(tmp_path, decoded_frames):
    path = write_video(tmp_path / "a.mp4", 10, 5)
    [clip] = decode_video(path, {"motion": MOTION}).samples["motion"]
    indices = np.array([read_index(frame) for frame in clip])
    np.testing.assert_allclose(indices - indices[0], 6 * np.arange(8), atol=3)
    assert len(decoded_frames) < 20
    dense = dataclasses.replace(RGB, every=0.1)
    assert np.array_equal(decode_video(path, {"motion": MOTION, "rgb": dense}).samples["motion"][0], clip)


def test_a_video_that_is_cheap_to_decode_is_sampled_densely(tmp_path):
    path = write_video(tmp_path / "a.mp4", 24, 3, size=(128, 72))
    expected = decode_video(path, {"rgb": dataclasses.replace(RGB, keyframes_first=False)})
    assert np.array_equal(decode_video(path, {"rgb": RGB}).samples["rgb"], expected.samples["rgb"])
