"""Decoding of all the modalities' samples from one video, which is opened once."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from pipeline.media import clock, decord_frames, frames, sample_counts
from pipeline.media.audio import decode_windows
from pipeline.media.container import MediaFile, get_start_time, open_media
from pipeline.media.damage import ZeroRunDetector, describe_truncation
from pipeline.media.keyframe_sampling import compute_clip_intervals, plan_clips, uses_keyframes
from pipeline.media.packet_scan import scan_packets
from pipeline.media.reader import IoTimer
from pipeline.media.sampling import DecodedVideo, InvalidVideoError, Pictures, Sampling, Sound
from pipeline.media.shots import select_shots
from pipeline.media.tracks import SeekableTrack, Track
from pipeline.media.uniform_sampling import ClipRequest

_MAX_SAMPLE_RATE = 48_000
_NO_STREAMS_MESSAGE = "the file has no video or audio stream"


@dataclass(frozen=True)
class _DecodeOptions:
    samplings: dict[str, Sampling]
    part: int
    decord_path: str | None  # None selects PyAV.

    @property
    def pictures(self) -> dict[str, Pictures]:
        return {modality: sampling for modality, sampling in self.samplings.items() if isinstance(sampling, Pictures)}


def _count_samples(track: Track, sampling: Sampling) -> int:
    return sample_counts.count_samples(sampling, track.end - track.start, track.rate)


def _decode_clips(track: Track, options: _DecodeOptions) -> dict[ClipRequest, list[np.ndarray]]:
    requests = plan_clips(track, options.pictures, options.part)
    if options.decord_path and (times := decord_frames.get_exact_frame_times(track)):
        with contextlib.suppress(Exception):  # Fall back to PyAV if decord is missing or fails.
            return decord_frames.decode_clips(options.decord_path, track.stream, times, requests, options.pictures)
    return frames.decode_clips(track, requests, options.pictures)


def _stack_clips(
    track: Track, pictures: Pictures, clips: dict[ClipRequest, list[np.ndarray]]
) -> tuple[np.ndarray, np.ndarray]:
    """Return one modality's samples and their intervals. A short clip is padded with its last frame."""
    samples = np.array([clip + clip[-1:] * (pictures.length - len(clip)) for clip in clips.values()])
    weights = None
    if uses_keyframes(track, pictures):
        times = compute_clip_intervals(track, list(clips))
        weights = np.diff(times).ravel().clip(1 / track.rate)
    else:
        indices = [request.index for request in clips]
        times = sample_counts.compute_intervals(track.start, track.end, _count_samples(track, pictures), indices)
    if not sample_counts.follows_cuts(pictures):
        return samples, times
    kept_count = sample_counts.count_kept_frames(track.end - track.start, pictures.min_kept_frames)
    kept, times = select_shots(samples[:, 0], times, kept_count, weights)
    return samples[kept], times


def _sample_tracks(tracks: Mapping[str, Track], options: _DecodeOptions) -> DecodedVideo:
    decoded = DecodedVideo()
    clips = _decode_clips(tracks["video"], options) if "video" in tracks and options.pictures else {}
    for modality, sampling in options.samplings.items():
        if not (track := tracks.get("audio" if isinstance(sampling, Sound) else "video")):
            continue
        parts = sample_counts.split_into_parts(sampling, _count_samples(track, sampling))
        decoded.part_count = max(decoded.part_count, len(parts))
        if isinstance(sampling, Sound):
            decoded.sample_rate = min(track.stream.cctx.sample_rate or _MAX_SAMPLE_RATE, _MAX_SAMPLE_RATE)
            result = decode_windows(track, sampling, decoded.sample_rate, options.part)
        else:
            modality_clips = {request: clip for request, clip in clips.items() if request.modality == modality and clip}
            result = _stack_clips(track, sampling, modality_clips) if modality_clips else None
        if result:
            decoded.samples[modality], decoded.times[modality] = result
    return decoded


def _validate_samples(decoded: DecodedVideo, tracks: Mapping[str, Track], options: _DecodeOptions) -> DecodedVideo:
    if not tracks:
        raise InvalidVideoError(_NO_STREAMS_MESSAGE)
    if "video" in tracks and not options.part:
        for modality, pictures in options.pictures.items():
            if modality not in decoded.samples and _count_samples(tracks["video"], pictures):
                raise InvalidVideoError("no frame could be decoded")
    return decoded


def _decode_media(media: MediaFile, options: _DecodeOptions) -> DecodedVideo:
    """Sample by seeking. If the file shows signs of damage, scan all its packets, and sample again if necessary."""
    zero_detector = ZeroRunDetector(media)
    all_tracks = [SeekableTrack(media, stream) for stream in media.streams]
    if media.is_broadcast:
        all_tracks[0].probe_clock()
    tracks: Mapping[str, Track] = {track.stream.type: track for track in all_tracks if not track.is_empty}
    start_times = [get_start_time(stream) for stream in media.streams]
    end_time = clock.find_playback_origin(start_times) + max(track.end for track in all_tracks)
    preroll_start = min(0.0, *start_times)

    def is_intact() -> bool:
        return (
            media.declared_duration > 0
            and not describe_truncation(media, end_time - preroll_start)
            and not zero_detector.describe_damage()
            and not any(track.has_unreliable_clock or track.is_empty for track in all_tracks)
        )

    decoded = None
    if is_intact():
        decoded = _sample_tracks(tracks, options)
        if is_intact():  # Sampling has read more of the file.
            return _validate_samples(decoded, tracks, options)

    scan = scan_packets(media)
    damage_note = zero_detector.describe_damage()
    has_different_tracks = any(
        stream_type not in tracks or abs(tracks[stream_type].end - track.end) > clock.MAX_JUMP_SECONDS
        for stream_type, track in scan.tracks.items()
    )
    if scan.is_repaired or damage_note or not media.declared_duration or has_different_tracks:
        tracks = scan.tracks
        decoded = None
    decoded = decoded or _sample_tracks(tracks, replace(options, decord_path=None))
    decoded.note = damage_note or describe_truncation(media, scan.end - preroll_start)
    return _validate_samples(decoded, tracks, options)


def decode_video(
    location: str, samplings: dict[str, Sampling], decoder: str = "pyav", io_timer: IoTimer | None = None, part: int = 0
) -> DecodedVideo:
    """Return the samples. Raises InvalidVideoError if the file is invalid, and OSError if the storage fails."""
    with open_media(location, io_timer or IoTimer()) as media:
        if not media.streams:
            raise InvalidVideoError(_NO_STREAMS_MESSAGE)
        if media.streams[0].type == "video":
            media.streams[0].cctx.thread_count = 1  # Each core runs one decoder process.
        decord_path = location if decoder == "decord" and media.reader.is_plain_file else None
        return _decode_media(media, _DecodeOptions(samplings, part, decord_path))
