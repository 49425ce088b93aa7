"""CPU seconds of the default sampling of all three modalities, on videos encoded as video sites serve them.

The baselines are evenly spaced sampling, which release 0.2.0 used, and decoding only the keyframes.
"""

import statistics
import time

import av

from benchmarks import footage
from pipeline.media.decode import decode_video
from pipeline.media.sampling import Pictures, Sound

_DEFAULT_SAMPLINGS = {
    "rgb": Pictures(None, 224, 224, (224, 224), keyframes_first=True, min_kept_frames=2),
    "motion": Pictures(None, 224, 224, 224, 8, 0.2, keyframes_first=True),
    "audio": Sound(3, 10, ""),
}
_EVEN_SAMPLINGS = {
    "rgb": Pictures(None, 224, 224, (224, 224)),
    "motion": Pictures(None, 224, 224, 224, 8, 0.2),
    "audio": Sound(3, 10, ""),
}
_REPEAT_COUNT = 3


def _decode_keyframes(path):
    with av.open(path) as container:
        stream = container.streams.video[0]
        stream.cctx.thread_count = 1
        stream.cctx.skip_frame = "NONKEY"
        return list(container.decode(stream))


def _measure_cpu_seconds(function, paths, *arguments):
    """Return the mean per video, from the fastest of a few repeats."""

    def time_call(path):
        start = time.process_time()
        function(str(path), *arguments)
        return time.process_time() - start

    return statistics.mean(min(time_call(path) for _ in range(_REPEAT_COUNT)) for path in paths)


def _compare_samplings(paths):
    seconds = _measure_cpu_seconds(decode_video, paths, _DEFAULT_SAMPLINGS)
    baseline_seconds = _measure_cpu_seconds(decode_video, paths, _EVEN_SAMPLINGS)
    keyframe_seconds = _measure_cpu_seconds(_decode_keyframes, paths)
    result = {"ratio": baseline_seconds / seconds, "seconds": seconds, "baseline_seconds": baseline_seconds}
    return result | {"cost_in_keyframe_decodes": seconds / keyframe_seconds}


def run_benchmark(output_directory, size):
    video_sets = footage.list_web_videos(output_directory, size)
    results = {name: _compare_samplings(paths) for name, paths in video_sets.items()}
    return {"ratio": min(result["ratio"] for result in results.values())} | results
