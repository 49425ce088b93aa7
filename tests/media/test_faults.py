"""Files with broken timestamps, zeroed ranges or unusual color or audio, and the classification of decoding errors."""

import contextlib
import os
import subprocess
import sys
import types

import av
import numpy as np
import psutil
import pytest

from pipeline.errors import WeblyError
from pipeline.media import decode as decoding
from pipeline.media import frames, uniform_sampling
from pipeline.media.decode import decode_video
from pipeline.media.decoder_process import DecoderProcess
from pipeline.media.sampling import InvalidVideoError, Pictures, Sound
from pipeline.storage import files

PICTURES = {"rgb": Pictures(8, 32, 32, resize=32)}
RGB_AND_AUDIO = PICTURES | {"audio": Sound(4, 1, "")}
H264 = "-c:v libx264 -preset veryfast -g 10 -pix_fmt yuv420p"
SECONDS = 32
parametrize_decoder = pytest.mark.parametrize("decoder", ["pyav", "decord"])


def run_ffmpeg(arguments, path, stdin=None):
    command = ["ffmpeg", "-v", "error", "-y", *arguments.split(), path]
    subprocess.run(command, input=stdin or b"", check=True)
    return path


def format_ramp_input(seconds, rate):
    """Return the ffmpeg arguments of an input whose brightness is proportional to time."""
    return f"-f lavfi -i color=s=16x16:r={rate}:d={seconds},geq=16+219*T/{seconds}:128:128,scale=128:64,setsar=1"


@pytest.fixture(scope="module")
def base_video(tmp_path_factory):
    """Return a video with a brightness ramp and a tone of 300 + 50 t hertz."""
    tone = f"-f lavfi -i aevalsrc=0.5*sin(2*PI*t*(300+25*t)):s=16000:d={SECONDS}"
    path = tmp_path_factory.mktemp("faults") / "base.mp4"
    return run_ffmpeg(f"{format_ramp_input(SECONDS, 10)} {tone} {H264} -movflags faststart", path)


@pytest.fixture(scope="module")
def noisy_video(base_video):
    """Return a video so large that the damage check samples it instead of reading all of it."""
    return run_ffmpeg(
        f"-i {base_video} -vf noise=alls=30:allf=t {H264} -crf 14 -movflags faststart", base_video.with_stem("noisy")
    )


def assert_evenly_sampled(decoded, fraction=1.0):
    """Assert one frame per eighth and one audio window per quarter of the first `fraction` of the video."""
    eighths = 8 * decoded.samples["rgb"].mean((1, 2, 3, 4)) / 255 / fraction
    np.testing.assert_allclose(eighths, np.arange(8) + 0.5, atol=0.7)
    if "audio" in decoded.samples:
        times = (np.abs(np.fft.rfft(decoded.samples["audio"])).argmax(1) - 300) / 50
        np.testing.assert_allclose(times, (np.arange(4) + 0.5) * SECONDS * fraction / 4, atol=1.5)


def shift_timestamps(source, target, seconds_to_add):
    """Write a copy in which `seconds_to_add(packet, time)` is added to each packet's pts."""
    with av.open(str(source)) as input_container, av.open(str(target), "w") as output_container:
        streams = [output_container.add_stream_from_template(stream) for stream in input_container.streams]
        for packet in input_container.demux():
            if packet.size:
                packet.pts += int(seconds_to_add(packet, packet.pts * packet.time_base) / packet.time_base)
                packet.stream = streams[packet.stream.index]
                output_container.mux(packet)
    return target


def zero_byte_range(path, start, end):
    content = bytearray(path.read_bytes())
    first = int(start * len(content))
    last = int(end * len(content))
    content[first:last] = bytes(last - first)
    path.write_bytes(content)
    return str(path)


@pytest.mark.parametrize("codecs", [f"{H264} -c:a aac -f mpegts", "-c:v mpeg2video -r 25 -q:v 2 -c:a mp2 -f vob"])
@pytest.mark.parametrize("clocks", [(0, 0, 0), (0, 5000, 5012), (900, 20, 70_000)])
def test_joined_recordings_are_sampled_throughout(base_video, tmp_path, codecs, clocks):
    joined = b""
    for (start, length), clock in zip([(0, 14), (14, 12), (26, 6)], clocks, strict=True):
        part = run_ffmpeg(
            f"-ss {start} -t {length} -i {base_video} {codecs} -output_ts_offset {clock}", tmp_path / "part"
        )
        joined += part.read_bytes()
    (tmp_path / "joined").write_bytes(joined)
    for decoder in ("pyav", "decord"):
        decoded = decode_video(str(tmp_path / "joined"), RGB_AND_AUDIO, decoder)
        assert decoded.samples.keys() == RGB_AND_AUDIO.keys() and not decoded.note
        assert_evenly_sampled(decoded)


@pytest.mark.parametrize("extension", ["mp4", "mkv", "ts", "flv"])
@pytest.mark.parametrize(
    ("kind", "seconds"), [("video", 0), ("video", 10), ("video", 13.3), ("video", 31.9), ("audio", 16)]
)
def test_an_outlier_timestamp_changes_nothing(base_video, tmp_path, extension, kind, seconds):
    def get_offset(packet, time):
        return 3000 if packet.stream.type == kind and abs(time - seconds) < 0.01 else 0

    path = shift_timestamps(base_video, tmp_path / f"stray.{extension}", get_offset)
    for decoder in ("pyav", "decord"):
        decoded = decode_video(str(path), RGB_AND_AUDIO, decoder)
        assert decoded.samples.keys() == RGB_AND_AUDIO.keys() and not decoded.note
        assert_evenly_sampled(decoded)


@parametrize_decoder
def test_a_jump_in_an_indexed_file_is_removed(base_video, tmp_path, decoder):
    path = shift_timestamps(base_video, tmp_path / "jump.mkv", lambda packet, time: 3000 if time >= 20 else 0)
    decoded = decode_video(str(path), RGB_AND_AUDIO, decoder)
    assert not decoded.note
    assert_evenly_sampled(decoded)


def test_a_jump_does_not_lower_the_frame_rate(base_video, tmp_path):
    late = "setts=pts=PTS+gte(N\\,319)*9000/TB:dts=DTS+gte(N\\,319)*9000/TB"
    in_order = run_ffmpeg(f"-i {base_video} -an {H264} -bf 0", tmp_path / "in_order.mp4")
    path = run_ffmpeg(f"-i {in_order} -c copy -bsf:v {late}", tmp_path / "late.mp4")
    assert_evenly_sampled(decode_video(str(path), PICTURES))


def test_a_picture_that_is_held_while_the_sound_plays_is_no_jump(base_video, tmp_path):
    path = run_ffmpeg(
        f"-i {base_video} -vf select='lt(t,3)+gt(t,29)' -fps_mode vfr {H264} -c:a copy", tmp_path / "held.mp4"
    )
    brightness = decode_video(str(path), PICTURES).samples["rgb"].mean((1, 2, 3, 4))
    assert len(set(brightness[1:7].tolist())) == 1


@parametrize_decoder
@pytest.mark.parametrize(
    ("name", "arguments"),
    [("live.mkv", "-c copy -live 1"), ("live.flv", "-c copy -flvflags no_duration_filesize"), ("moving.gif", "")],
)
def test_gifs_and_files_without_a_duration(base_video, tmp_path, decoder, name, arguments):
    decoded = decode_video(str(run_ffmpeg(f"-i {base_video} {arguments}", tmp_path / name)), RGB_AND_AUDIO, decoder)
    assert not decoded.note and ("audio" in decoded.samples) == (name != "moving.gif")
    assert_evenly_sampled(decoded)


@pytest.mark.parametrize("extension", ["mp4", "mkv", "ts", "flv"])
def test_zeroed_ranges_are_reported_and_the_rest_is_used(noisy_video, tmp_path, extension):
    path = run_ffmpeg(f"-i {noisy_video} -c copy -movflags faststart", tmp_path / f"a.{extension}")
    content = path.read_bytes()

    def write_damaged_file(start, end):
        path.write_bytes(content)
        return zero_byte_range(path, start, end)

    for decoder in ("pyav", "decord"):
        assert not decode_video(write_damaged_file(0, 0), RGB_AND_AUDIO, decoder).note
        tail = decode_video(write_damaged_file(0.5, 1), RGB_AND_AUDIO, decoder)
        assert tail.note.startswith("truncated")
        assert_evenly_sampled(tail, fraction=0.5)
        with_gap = decode_video(write_damaged_file(0.2, 0.5), RGB_AND_AUDIO, decoder)
        assert with_gap.note.startswith("damaged") and with_gap.samples["rgb"][-1].mean() > 210
        # No sample falls in this range.
        assert decode_video(write_damaged_file(0.2, 0.22), {"rgb": Pictures(1, 32, 32, 32)}, decoder).note.startswith(
            "damaged"
        )


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("silent.mov", "-c:v copy -af volume=0 -c:a pcm_s16le -ar 48000"),
        ("silent.mkv", "-c:v copy -af volume=0 -c:a pcm_s24le -ar 96000 -t 4"),
        ("black.avi", "-vf lutyuv=y=0 -c:v rawvideo -pix_fmt bgr24 -an -t 8"),
        ("stuffed.mov", "-c:v mpeg2video -r 25 -b:v 4M -minrate 4M -maxrate 4M -bufsize 1M -t 3"),
        ("reserved.mp4", "-c copy -moov_size 100000"),
    ],
)
def test_silence_and_padding_are_not_damage(base_video, tmp_path, name, arguments):
    path = run_ffmpeg(f"-i {base_video} {arguments}", tmp_path / name)
    assert bytes(4096) in path.read_bytes()
    assert not decode_video(str(path), RGB_AND_AUDIO).note


def test_a_healthy_file_is_not_scanned(base_video, tmp_path, monkeypatch):
    monkeypatch.delattr(decoding, "scan_packets")
    for extension in ("mp4", "mkv", "ts", "flv"):
        assert_evenly_sampled(
            decode_video(str(run_ffmpeg(f"-i {base_video} -c copy", tmp_path / f"a.{extension}")), RGB_AND_AUDIO)
        )


def test_one_keyframe_in_ten_minutes(tmp_path, monkeypatch):
    path = run_ffmpeg(f"{format_ramp_input(600, 2)} {H264} -g 9999 -sc_threshold 0", tmp_path / "long.mp4")
    for decoder in ("pyav", "decord"):
        assert_evenly_sampled(decode_video(str(path), PICTURES, decoder))
    monkeypatch.setattr(uniform_sampling, "_PIXEL_BUDGET", 1)
    assert decode_video(str(path), PICTURES).samples["rgb"].max() < 30  # the first minute


def decode_flat_color(tmp_path, planes, tags, decoder, depth=10):
    """Return the decoded RGB of a uniform frame whose three components are `planes`."""
    pixel_format, dtype = ("yuv420p10le", "<u2") if depth == 10 else ("yuv420p", "u1")
    picture = np.repeat(planes, [128 * 64, 64 * 32, 64 * 32]).astype(dtype).tobytes()
    source = f"-f rawvideo -s 128x64 -pix_fmt {pixel_format} {tags} -i -"
    path = run_ffmpeg(f"{source} -c:v libx264 -qp 1 {tags}", tmp_path / "flat.mp4", picture * 3)
    return decode_video(str(path), PICTURES, decoder).samples["rgb"].mean((0, 1, 2, 3))


@parametrize_decoder
@pytest.mark.parametrize(("transfer", "white"), [("smpte2084", 573), ("arib-std-b67", 721)])
def test_hdr_is_tone_mapped(tmp_path, decoder, transfer, white):
    tags = f"-color_trc {transfer} -color_primaries bt2020 -colorspace bt2020nc"
    reference = decode_flat_color(tmp_path, (white, 512, 512), tags, decoder)
    assert 235 < reference.min() <= reference.max() < decode_flat_color(tmp_path, (900, 512, 512), tags, decoder).min()
    assert decode_flat_color(tmp_path, (white // 4, 128, 128), tags, decoder, depth=8).min() > 235


def test_hdr_red_is_red(tmp_path):
    """The values are those of BT.709's red at reference white, in PQ and BT.2020."""
    tags = "-color_trc smpte2084 -color_primaries bt2020 -colorspace bt2020nc"
    red, green, blue = decode_flat_color(tmp_path, (392, 438, 608), tags, "pyav")
    assert red > 225 and max(green, blue) < 35


@parametrize_decoder
def test_rare_matrices(tmp_path, decoder):
    orange = decode_flat_color(tmp_path, (110, 118, 208), "-colorspace ycgco -color_range pc", decoder, depth=8)
    np.testing.assert_allclose(orange, [200, 100, 40], atol=3)
    for matrix in ("bt2020c", "smpte2085", "chroma-derived-nc", "ictcp"):
        gray = decode_flat_color(tmp_path, (126, 128, 128), f"-colorspace {matrix}", decoder, depth=8)
        np.testing.assert_allclose(gray, 128, atol=3)


@pytest.mark.parametrize("codec", ["pcm_s16le", "aac"])
def test_antiphase_stereo_is_not_canceled(base_video, tmp_path, codec):
    path = run_ffmpeg(f"-i {base_video} -c:v copy -af pan=stereo|c0=c0|c1=-1*c0 -c:a {codec}", tmp_path / "opposed.mov")
    decoded = decode_video(str(path), RGB_AND_AUDIO)
    assert decoded.samples["audio"].std() > 0.3
    assert_evenly_sampled(decoded)


def test_decord_decodes_an_ordinary_file(base_video, monkeypatch):
    monkeypatch.delattr(frames, "decode_clips")
    assert_evenly_sampled(decode_video(str(base_video), PICTURES, "decord"))
    assert not [
        mapping for mapping in psutil.Process().memory_maps() if "nvblas" in mapping.path
    ]  # faiss would crash in it


def test_pyav_is_the_fallback_for_a_decord_that_fails_or_is_absent(base_video, monkeypatch):
    def raise_error(*_, **__):
        raise RuntimeError("Error sending packet")

    expected = decode_video(str(base_video), PICTURES).samples["rgb"]
    monkeypatch.setitem(sys.modules, "decord", types.SimpleNamespace(VideoReader=raise_error))
    assert np.array_equal(decode_video(str(base_video), PICTURES, "decord").samples["rgb"], expected)
    monkeypatch.setitem(sys.modules, "decord", None)
    assert np.array_equal(decode_video(str(base_video), PICTURES, "decord").samples["rgb"], expected)


@pytest.mark.parametrize("error", [ValueError("GCS failed"), OSError("ACCESS_DENIED")])
@pytest.mark.parametrize("successful_reads", [None, 0, 3])
def test_a_storage_error_is_an_os_error(noisy_video, monkeypatch, error, successful_reads):
    class FailingFile:
        def __init__(self, location):
            if successful_reads is None:
                raise error
            self.reads = 0

        def size(self):
            return noisy_video.stat().st_size

        def read_at(self, size, offset):
            self.reads += 1
            if self.reads > successful_reads:
                raise error
            return noisy_video.read_bytes()[offset : offset + size]

        def close(self):
            pass

    monkeypatch.setattr(files, "open_file", FailingFile)
    with pytest.raises(OSError, match=str(error)):
        decode_video(str(noisy_video), RGB_AND_AUDIO)


@pytest.fixture
def create_patched_decoder(tmp_path, monkeypatch):
    """Return a factory of single-attempt decoders whose child process imports a replacement for one module."""
    monkeypatch.setattr("pipeline.media.decoder_process._MAX_ATTEMPTS", 1)

    def create_decoder(module, source, decoder="pyav", timeout=30):
        (tmp_path / f"{module}.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path)
        return contextlib.closing(DecoderProcess(decoder, timeout))

    return create_decoder


def format_open_patch(statement):
    lines = ["import av, os, resource, signal", "resource.setrlimit(resource.RLIMIT_CORE, (0, 0))"]
    return "\n".join([*lines, "def fault(*_, **__):", f"    {statement}", "av.open = fault"])


@pytest.mark.parametrize(
    ("statement", "kind", "message"),
    [
        ("os.kill(os.getpid(), signal.SIGSEGV)", InvalidVideoError, "crashed"),
        ("while True: pass", InvalidVideoError, "decode_timeout"),
        ("os.kill(os.getpid(), signal.SIGKILL)", OSError, "memory"),
        ("raise MemoryError", OSError, "memory"),
        ("raise av.error.MemoryError(12, 'no room')", OSError, "memory"),
        ("import not_installed", WeblyError, "not_installed"),
    ],
)
def test_only_errors_caused_by_the_file_make_a_video_invalid(
    base_video, create_patched_decoder, statement, kind, message
):
    timeout = 0.3 if message == "decode_timeout" else 30
    with (
        create_patched_decoder("sitecustomize", format_open_patch(statement), timeout=timeout) as decoder,
        pytest.raises(kind, match=message),
    ):
        decoder(str(base_video), PICTURES)


def test_a_decoder_that_cannot_start_stops_the_run(base_video, create_patched_decoder):
    broken = create_patched_decoder("av", "raise ImportError('libavcodec is missing')")
    with broken as decoder, pytest.raises(WeblyError, match="libavcodec is missing"):
        decoder(str(base_video), PICTURES)


def test_a_library_error_does_not_make_a_video_invalid(base_video, create_patched_decoder):
    changed = create_patched_decoder("sitecustomize", format_open_patch("raise TypeError('an unexpected keyword')"))
    with changed as decoder, pytest.raises(OSError, match="unexpected keyword"):
        decoder(str(base_video), PICTURES)


def test_pyav_is_the_fallback_for_a_decord_that_crashes(base_video, create_patched_decoder):
    source = "import os, resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0)); os.abort()"
    with create_patched_decoder("decord", source, "decord") as decoder:
        assert_evenly_sampled(decoder(str(base_video), PICTURES))


def test_a_storage_stall_fails_only_that_attempt(base_video, tmp_path):
    os.mkfifo(tmp_path / "stalls.mp4")  # opening it blocks in native code
    with contextlib.closing(DecoderProcess("pyav", timeout=1)) as decoder:
        with pytest.raises(OSError, match="stalled"):
            decoder(str(tmp_path / "stalls.mp4"), PICTURES)
        assert_evenly_sampled(decoder(str(base_video), PICTURES))
