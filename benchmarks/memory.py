"""Peak memory of extraction, over all processes, at 200 and at 2,000 videos."""

from benchmarks import footage
from benchmarks.timing import SMOKE_SIZE, run_webly

_FEWER_FRAMES = ("features.rgb.frames=2", "features.motion=false", "features.audio=false")  # to take minutes, not hours
_SMOKE_OVERRIDES = ("features.rgb.encoder=benchmarks.tiny:load", "features.text=false")


def run_benchmark(directory, size):
    footage.write_video(directory / "clip.mp4", 320, 240, 2)
    jobs = [
        footage.create_linked_job(directory / str(count), directory / "clip.mp4", max(int(count * size), 1))
        for count in (200, 2000)
    ]
    overrides = _FEWER_FRAMES + (_SMOKE_OVERRIDES if size <= SMOKE_SIZE else ())
    small_peak_gb, large_peak_gb = (
        run_webly("run", job, "--until", "features", *overrides, watch_memory=True).peak_gb for job in jobs
    )
    return {"ratio": small_peak_gb / large_peak_gb, "peak_gb_at_200": small_peak_gb, "peak_gb_at_2000": large_peak_gb}
