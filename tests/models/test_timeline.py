import numpy as np
import pytest

from pipeline.data.catalog.samples import create_sample_rows, decode_samples
from pipeline.models import pooling
from pipeline.models.timeline import Samples, Segments, Timeline


def generate_samples(generator, video_count, width=3):
    """Return samples with gaps, overlaps and videos without any sample."""
    counts = generator.integers(0, 6, video_count)
    starts = np.concatenate([np.sort(generator.uniform(0, 100, count)) for count in counts])
    times = np.column_stack([starts, starts + generator.uniform(0.5, 40, len(starts))]).astype("f4")
    return Samples(counts, times, generator.standard_normal((len(starts), width)).astype("f4"))


def test_several_vectors_of_one_audio_window_are_averaged():
    samples = Samples.from_video(np.array([[0, 10], [10, 40]]), np.array([[1], [3], [5], [7]], "f4"))
    assert samples.vectors.tolist() == [[2], [6]] and samples.average_by_video(samples.vectors).tolist() == [[5]]


def create_one_second_segments(*counts):
    starts = np.concatenate([np.arange(count) for count in counts])
    return Segments(np.array(counts), np.column_stack([starts, starts + 1]).astype("f4"))


@pytest.mark.parametrize("seed", range(10))
def test_segments_tile_their_videos_and_hold_their_own_samples(seed):
    generator = np.random.default_rng(seed)
    samples = {name: generate_samples(generator, 30) for name in ("rgb", "audio")}
    timeline = Timeline.from_samples(
        {
            name: modality_samples.average_by_video(modality_samples.vectors)
            for name, modality_samples in samples.items()
        },
        samples,
    )
    for video in range(30):
        video_timeline = timeline[np.array([video])]
        parts = {name: modality_samples[np.array([video])] for name, modality_samples in samples.items()}
        sample_times = np.vstack([modality_samples.times for modality_samples in parts.values()])
        assert video_timeline.counts[0] == max(1, *(modality_samples.counts[0] for modality_samples in parts.values()))
        if len(sample_times):
            assert (video_timeline.times[0, 0], video_timeline.times[-1, 1]) == (sample_times.min(), sample_times.max())
            assert (video_timeline.times[1:, 0] == video_timeline.times[:-1, 1]).all()
            assert (np.diff(video_timeline.times) > -0.011).all()
        for name, modality_samples in parts.items():
            allowed = modality_samples.vectors if len(modality_samples.vectors) else np.zeros((1, 3))
            assert np.isclose(video_timeline.features[name][:, None], allowed, atol=1e-5).all(axis=2).any(axis=1).all()


@pytest.mark.parametrize("size", [1e-9, 1, 1e9])
def test_stored_samples_keep_three_digits_at_any_size(size):
    samples = generate_samples(np.random.default_rng(0), 20)
    samples = Samples(samples.counts, samples.times, samples.vectors * np.float32(size))
    decoded = decode_samples("rgb", create_sample_rows("rgb", samples))
    assert (decoded.counts == samples.counts).all() and (decoded.times == samples.times).all()
    np.testing.assert_allclose(decoded.vectors, samples.vectors, atol=2e-3 * size)


def test_smoothing_does_not_cross_videos():
    logits = np.array([0, 0, 9, 3, 3], "f4")[:, None]
    assert pooling.smooth_logits(create_one_second_segments(3, 2), logits, 3)[:, 0].tolist() == [0, 3, 4.5, 3, 3]


def test_moments_are_runs_and_a_video_without_one_gives_its_best():
    logits = np.array([2, 3, -5, 1, -9, -4, -8], "f4")[:, None]
    moments = pooling.find_moments(create_one_second_segments(4, 3), logits)
    assert moments.select("video", "start", "end", "logit").rows() == [(0, 0, 2, 3), (0, 3, 4, 1), (1, 1, 2, -4)]


def test_pooling_neither_dilutes_a_short_peak_nor_favors_long_videos():
    generator = np.random.default_rng(0)
    videos = create_one_second_segments(*[60] * 200, *[3600] * 200)
    logits = generator.normal(-6, 1, (len(videos.times), 1)).astype("f4")
    short, long = pooling.Pooling.from_weight(1).pool_logits(videos, logits).reshape(2, -1).mean(axis=1)
    assert long - short < 0.7
    logits[-10:] = 5
    assert pooling.Pooling.from_weight(1).pool_logits(videos, logits)[-1] > 1.5
