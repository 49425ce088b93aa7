"""Duplicate detection on feature vectors."""

import numpy as np
import pytest

from pipeline.data.dedup.grouping import find_group_leaders
from pipeline.data.dedup.signatures import Signatures, fit_hashers
from tests.support import projects


def find_leaders(**features):
    features = {name: values.astype(np.float32) for name, values in features.items()}
    hashers = fit_hashers({name: values[:2000] for name, values in features.items()})
    signatures = Signatures.from_features(features, hashers)
    return find_group_leaders(signatures, hashers, np.arange(len(signatures.exact_hashes)))


def sample_normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape)


@pytest.mark.parametrize("offset", [0, 20])
def test_near_duplicates_are_grouped_and_videos_of_one_concept_are_not(offset):
    videos = offset + 0.5 * sample_normal(0, 10, 256)[np.arange(3000) % 10] + sample_normal(1, 3000, 256)
    duplicates = videos[:300] + 0.25 * sample_normal(2, 300, 256)
    assert find_leaders(rgb=np.vstack([videos, duplicates])).tolist() == [*range(3000), *range(300)]


def test_low_dimensional_features_that_are_merely_close_are_not_duplicates():
    table = projects.generate_items(30_000)
    for name in ("look", "sound"):
        values = table[name].to_numpy()
        assert find_leaders(only=np.vstack([values, values[:5]])).tolist() == [*range(30_000), *range(5)]


def test_audio_can_veto_a_match_but_cannot_create_one():
    rgb = sample_normal(0, 200, 128)
    audio = sample_normal(1, 200, 128)
    extra_rgb = np.vstack([rgb[0], rgb[1], sample_normal(2, 128)])
    extra_audio = np.vstack([sample_normal(3, 128), np.zeros(128), audio[2]])
    assert find_leaders(rgb=np.vstack([rgb, extra_rgb]), audio=np.vstack([audio, extra_audio]))[200:].tolist() == [
        200,
        1,
        202,
    ]


def test_huge_groups_are_not_split():
    black = sample_normal(1, 128) + 0.01 * sample_normal(2, 20_000, 128)
    leaders = find_leaders(rgb=np.vstack([sample_normal(0, 2000, 128), black, np.ones((20_000, 128))]))
    assert leaders.tolist() == [*range(2000), *[2000] * 20_000, *[22_000] * 20_000]
