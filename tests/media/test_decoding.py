import contextlib
import io
import socket
import subprocess

import av
import numpy as np
import pytest

from pipeline.media.decode import decode_video
from pipeline.media.excerpts import render_excerpt
from pipeline.media.reader import IoTimer
from pipeline.media.sampling import Excerpt, InvalidVideoError, Pictures, Sound
from tests.support.projects import write_clip

FULL_FRAMES = {"rgb": Pictures(8, 64, 128, resize=(64, 128)), "motion": Pictures(2, 64, 128, (64, 128), length=4)}
SOUND = {"audio": Sound(2, 2, "")}
DECODERS = ("pyav", "decord")


def read_frame_number(frame):
    """Return the frame number, which the generated videos encode as binary bars."""
    return sum(1 << bit for bit in range(8) if frame[8:24, 16 * bit + 6 : 16 * bit + 10].mean() > 128)


@pytest.fixture(scope="module")
def edge_case_directory(shared, tmp_path_factory):
    directory = tmp_path_factory.mktemp("awkward")
    subprocess.run([shared / "bin/make-awkward-videos", directory], check=True)
    return directory


def read_frame_numbers(path):
    """Yield each frame's number in presentation order."""
    with av.open(str(path)) as media, contextlib.suppress(av.FFmpegError):
        stream = media.streams.best("video")
        yield from (read_frame_number(frame.to_ndarray(format="rgb24")) for frame in media.decode(stream))


@pytest.mark.parametrize("decoder", DECODERS)
def test_edge_case_videos_give_the_correct_frames_and_sound(edge_case_directory, decoder):
    paths = [path for path in sorted(edge_case_directory.iterdir()) if path.stem not in ("rotated", "cover_only")]
    assert len(paths) == 21
    for path in paths:
        decoded = decode_video(str(path), FULL_FRAMES | SOUND, decoder)
        all_numbers = list(read_frame_numbers(path))
        numbers = [read_frame_number(sample[0]) for sample in decoded.samples["rgb"]]
        assert numbers == sorted(set(numbers)) and len(numbers) == 8, path.name
        # A frame from each eighth of the time. vfr.mp4 shows its second hundred four times as long.
        get_time = (lambda n: n + 3 * max(n - 100, 0)) if path.stem == "vfr" else (lambda n: n)
        eighths = (
            8
            * (np.array(list(map(get_time, numbers))) - all_numbers[0])
            / (get_time(all_numbers[-1]) + 1 - all_numbers[0])
        )
        assert np.abs(eighths - np.arange(8) - 0.5).max() < 0.5 + 0.5 * bool(decoded.note) + 0.1, path.name
        for frames in decoded.samples["motion"]:
            assert np.diff(list(map(read_frame_number, frames))).tolist() == [1, 1, 1], path.name
        assert decoded.note.startswith("truncated") == (path.stem == "truncated"), path.name
        if path.stem not in ("truncated", "vfr", "edit_list"):  # the tone is at 200 + 200 t hertz
            pitches = np.abs(np.fft.rfft(decoded.samples["audio"])) ** 2
            centers = pitches @ np.arange(pitches.shape[1]) / pitches.sum(1) / 2
            np.testing.assert_allclose(centers, [600, 1400], atol=40, err_msg=path.name)


@pytest.mark.parametrize("decoder", DECODERS)
def test_rotation_pixel_aspect_and_covers(edge_case_directory, decoder):
    upright = decode_video(
        str(edge_case_directory / "rotated.mp4"), {"rgb": Pictures(8, 128, 64, resize=64)}, decoder
    ).samples["rgb"]
    plain = decode_video(str(edge_case_directory / "plain.mp4"), FULL_FRAMES, decoder).samples["rgb"]
    assert [read_frame_number(np.rot90(sample[0], -1)) for sample in upright] == [
        read_frame_number(sample[0]) for sample in plain
    ]
    # Shown 256 wide, the middle 128 columns hold bits 2 to 5, each twice as wide.
    wide = decode_video(
        str(edge_case_directory / "wide_pixels.mp4"), {"rgb": Pictures(8, 64, 128, resize=64)}, decoder
    ).samples["rgb"]
    for stretched, original in zip(wide, plain, strict=True):
        assert read_frame_number(stretched[0]) == sum(
            3 << 2 * bit for bit in range(4) if read_frame_number(original[0]) >> bit + 2 & 1
        )
    assert decode_video(str(edge_case_directory / "cover_only.mp4"), FULL_FRAMES | SOUND, decoder).samples.keys() == {
        "audio"
    }


@pytest.mark.parametrize("decoder", DECODERS)
def test_real_edge_case_files_match_ffmpeg(shared, decoder):
    for path in sorted((shared / "data/awkward").iterdir()):
        samples = decode_video(str(path), {"rgb": Pictures(3, 128, 128, resize=128)} | SOUND, decoder).samples
        if path.name == "ac3.mkv":
            assert samples.keys() == {"audio"}
            continue
        upright = "scale='if(gt(dar,1),128*dar,128)':'if(gt(dar,1),128,128/dar)',format=rgb24,crop=128:128"
        command = [
            "ffmpeg",
            "-v",
            "error",
            "-i",
            path,
            "-vf",
            upright,
            "-fps_mode",
            "passthrough",
            "-f",
            "rawvideo",
            "-",
        ]
        expected, actual = (
            np.frombuffer(pixels, np.uint8).reshape(-1, 16, 8, 16, 8, 3).mean((2, 4))
            for pixels in (subprocess.check_output(command), samples["rgb"].tobytes())
        )
        assert max(np.abs(expected - pixels).mean((1, 2, 3)).min() for pixels in actual) < 8, path.name


def test_a_silent_video_keeps_its_picture(tmp_path):
    write_clip(tmp_path / "a.mp4", 1, 0, sound=False)
    samples = decode_video(str(tmp_path / "a.mp4"), FULL_FRAMES | SOUND).samples
    assert samples.keys() == FULL_FRAMES.keys() and samples["rgb"].mean((0, 1, 2, 3)).argmax() == 1


@pytest.mark.parametrize("decoder", DECODERS)
def test_a_playlist_opens_no_other_file_or_address(tmp_path, decoder):
    write_clip(tmp_path / "real.mp4", 0, 0)
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"http://127.0.0.1:{server.getsockname()[1]}/a.ts"
        playlists = [
            f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{target}\n#EXT-X-ENDLIST\n"
            for target in (address, "real.mp4")
        ]
        for content in [*playlists, "ffconcat version 1.0\nfile real.mp4\n"]:
            (tmp_path / "list.mp4").write_text(content)
            with pytest.raises(InvalidVideoError, match="a playlist"):
                decode_video(str(tmp_path / "list.mp4"), FULL_FRAMES, decoder)
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_a_picture_above_the_limit_is_refused(tmp_path):
    huge = ["-f", "lavfi", "-i", "color=s=8400x4400", "-frames:v", "1", "-c:v", "mjpeg", tmp_path / "huge.avi"]
    subprocess.run(["ffmpeg", "-v", "error", *huge], check=True)
    with pytest.raises(InvalidVideoError, match="above the limit"):
        decode_video(str(tmp_path / "huge.avi"), FULL_FRAMES)


def test_any_video_gives_a_browser_compatible_clip_of_the_requested_interval(edge_case_directory, shared):
    for path in [*sorted(edge_case_directory.iterdir()), *sorted((shared / "data/awkward").iterdir())]:
        with av.open(io.BytesIO(render_excerpt(Excerpt(str(path), 2, 3, 480), IoTimer()))) as media:
            assert {stream.cctx.codec.name for stream in media.streams} <= {"h264", "aac"}, path.name
            frames = [frame for stream in media.streams.video for frame in media.decode(stream)]
        assert all(frame.format.name == "yuv420p" for frame in frames), path.name
        if path.parent == edge_case_directory and path.stem not in ("rotated", "cover_only", "wide_pixels"):
            all_numbers = list(read_frame_numbers(path))
            clip_numbers = [read_frame_number(frame.to_ndarray(format="rgb24")) - all_numbers[0] for frame in frames]
            assert (
                abs(clip_numbers[0] - 50) <= 3
                and clip_numbers == sorted(clip_numbers)
                and abs(clip_numbers[-1] - 74) <= 3
            ), path.name
