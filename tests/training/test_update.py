"""An update from stored state, where names and titles recover positives and concepts compete."""

import dataclasses

import numpy as np
import pytest

from pipeline.models.timeline import Segments
from pipeline.storage.state import decode_state, encode_state
from pipeline.training.cotraining.update import STATE_TYPES, Increment, update_model
from pipeline.training.data import Selection
from pipeline.training.distributed import DistributedContext
from pipeline.training.fit import fit_model
from pipeline.training.settings import TrainSettings
from tests.support import corpora


def create_case(name):
    if name == "names":
        corpus = corpora.JointEmbedding(0).create_corpus(np.arange(6), recall=0.2)
    else:
        corpus = corpora.generate_corpus(0, videos=3000, signal=0.4)
    block = corpus.block
    if name == "segments":
        times = np.tile(np.array([[0, 30], [30, 60]], np.float32), (len(block), 1))
        features = {modality: values.repeat(2, axis=0) for modality, values in block.features.items()}
        block = dataclasses.replace(block, features=features, segments=Segments(np.full(len(block), 2), times))
    return corpus, block


@pytest.mark.parametrize("name", ["names", "titles", "segments"])
def test_an_update_agrees_with_a_full_fit(name):
    corpus, block = create_case(name)
    data = corpus.data
    settings = TrainSettings(without=["tuning"])
    earlier_count = int(len(block) / 1.1)
    is_new_pair = data.pairs.row_id >= earlier_count
    earlier_data = dataclasses.replace(data, video_count=earlier_count, pairs=data.pairs[~is_new_pair])
    earlier = fit_model(earlier_data, lambda _: iter([block[:earlier_count]]), settings)

    def pad_values(values):
        return np.pad(values, (0, is_new_pair.sum()))

    old = earlier.selection
    votes = {voter: pad_values(values) for voter, values in old.votes.items()}
    selection = Selection(
        *map(pad_values, (old.weight, old.history)), 2, *map(pad_values, (old.score, old.easiness)), votes
    )
    new_block = block[earlier_count:]
    increment = Increment(new_block.row_id, new_block.row_id, is_new_pair, selection)
    state = decode_state(encode_state(earlier.update_state, STATE_TYPES), STATE_TYPES)
    updated = update_model(data, lambda _: iter([new_block]), settings, DistributedContext(), increment, state)

    fresh = fit_model(data, lambda _: iter([block]), settings)
    assert corpus.compute_map(updated) == pytest.approx(corpus.compute_map(fresh), abs=0.003)
    assert np.corrcoef(corpus.predict_logits(updated).ravel(), corpus.predict_logits(fresh).ravel())[0, 1] > 0.98
    assert np.abs(updated.selection.score - fresh.selection.score)[is_new_pair].mean() < 0.08
    # The last column of Y'X sums the targets, so it shows that unmatched positives were recovered too.
    target_sums = [float(result.update_state["statistics"]["cross"][..., -1].sum()) for result in (updated, fresh)]
    assert target_sums[0] == pytest.approx(target_sums[1], rel=0.06)
