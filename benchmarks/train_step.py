"""One MMCo step with linear heads of 1,152 and 384 inputs, against the obvious dense autograd step."""

import statistics
from unittest import mock

import numpy as np
import torch

from benchmarks import synthetic
from benchmarks.timing import time_call
from pipeline.models.normalizer import Normalizer, Scaling
from pipeline.training import equations
from pipeline.training.baselines.self_paced import SelfPacedLearner
from pipeline.training.data import LabelPairs, TrainingData, VideoBlock
from pipeline.training.distributed import DistributedContext
from pipeline.training.loader import DataLoader
from pipeline.training.settings import TrainSettings

BATCH_SIZE = 1024


def create_learner(parts, device="cpu"):
    """Return a learner with the published recipe, on generated videos in memory."""
    starts = np.cumsum([0] + [len(part.content) for part in parts])
    noisy = np.vstack([part.noisy + [start, 0] for part, start in zip(parts, starts, strict=False)])
    confidence = np.concatenate([part.confidence for part in parts])
    # Every concept needs an example, so the few that have none are given one.
    missing = np.setdiff1d(np.arange(synthetic.CONCEPT_COUNT), noisy[:, 1])
    noisy = np.vstack([noisy, np.column_stack([missing % starts[-1], missing])])
    order = np.argsort(noisy[:, 0], kind="stable")
    (row_id, concept) = noisy[order].T.copy()
    confidence = np.pad(confidence, (0, len(missing)), constant_values=1)[order]
    features = {"content": np.vstack([part.content for part in parts])}
    features["text"] = np.vstack([synthetic.generate_text_features(part) for part in parts])
    rows = np.arange(starts[-1])
    feature_dims = {name: values.shape[1] for name, values in features.items()}
    pairs = LabelPairs(row_id, row_id, concept, confidence, np.zeros(len(row_id), np.int8), np.ones(len(row_id), bool))
    data = TrainingData(len(rows), synthetic.CONCEPT_COUNT, pairs, feature_dims, 0, {})
    block = VideoBlock(rows, rows, rows, features)
    normalizer = Normalizer({name: Scaling.fit(values[:8192]) for name, values in features.items()})
    loader = DataLoader(
        data, lambda number: iter([block]), DistributedContext(device=torch.device(device)), normalizer, len(rows)
    )
    return SelfPacedLearner(
        loader, TrainSettings(method="mmco", recipe="paper", voters=["concat", "text"], batch_size=BATCH_SIZE)
    )


class DenseBaseline:
    """The baseline: dense labels and weights, autograd and Adam. It uses a learner's queues and initial weights."""

    def __init__(self, learner):
        self.learner = learner
        self.heads = {
            name: [p.clone().requires_grad_() for p in head.parameters] for name, head in learner.heads.items()
        }
        self.optimizer = torch.optim.Adam([p for head in self.heads.values() for p in head], 1e-3)

    def take_step(self, batch, keep):
        learner = self.learner
        indices = (batch.entry_row, batch.entry_concept)
        inputs = learner.split_inputs(batch)
        logits = [torch.nn.functional.linear(inputs[name], *head) for name, head in self.heads.items()]
        with torch.no_grad():
            learner.update_weights(batch, torch.stack([head_logits[indices].sigmoid() for head_logits in logits]), keep)
            labels = torch.zeros_like(logits[0])
            weights = torch.ones_like(logits[0])
            labels[indices] = 1.0
            weights[indices] = learner.weight[learner.loader.context.to_device(batch.pair_index)]
        self.optimizer.zero_grad()
        (
            sum(equations.compute_weighted_loss(weights, head_logits, labels) for head_logits in logits) / BATCH_SIZE
        ).backward()
        self.optimizer.step()


def time_steps(step, batches, device="cpu"):
    def take_synchronized_step(batch):
        step(batch, 0.6)
        if device == "cuda":
            torch.cuda.synchronize()

    return statistics.median([time_call(take_synchronized_step, batch) for batch in batches][2:])


def compare_steps(video_count, device="cpu"):
    parts = [synthetic.generate_videos(video_count, 0)]
    learner = create_learner(parts, device)
    dense = DenseBaseline(create_learner(parts, device))
    batches = list(learner.loader.iterate_steps(0, BATCH_SIZE))
    fused_seconds = time_steps(learner.take_step, batches, device)
    dense_seconds = time_steps(dense.take_step, batches, device)
    fused_weight = learner.heads["concat"].parameters[0]
    dense_weight = dense.heads["concat"][0].detach()
    difference = float((fused_weight - dense_weight).norm() / dense_weight.norm())
    result = {
        "ratio": dense_seconds / fused_seconds,
        "rows_per_s": BATCH_SIZE / fused_seconds,
        "baseline_rows_per_s": BATCH_SIZE / dense_seconds,
    }
    return result | {"relative_difference_of_weights": difference}, learner, batches


def run_benchmark(directory, size):
    result, learner, batches = compare_steps(max(int(24 * size), 3) * BATCH_SIZE)
    # Disabling oneDNN measures the speedup that does not come from the matrix multiplication library.
    with mock.patch("pipeline.training.linalg._HAS_ONEDNN", False):
        same_library = BATCH_SIZE / time_steps(learner.take_step, batches)
    return result | {"ratio_with_the_baselines_products": same_library / result["baseline_rows_per_s"]}
