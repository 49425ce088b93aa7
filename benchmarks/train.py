"""`auto` through `webly run`, against the dense step for the published 35 epochs on data already in memory.

The baseline's time is that of a sample of its steps, times their number. Its final mAP comes from all 35 epochs, run
through the fused step, which `train-step` shows to do the same arithmetic. It also has a text modality, which `auto`
does without. On real features, `auto` is also compared with plain ridge regression on the same matrix products.
"""

import time

import numpy as np
import polars as pl
import torch

import pipeline
from benchmarks import synthetic, train_step
from benchmarks.real import DATA
from benchmarks.timing import SMOKE_SIZE, run_webly, time_call
from pipeline.evaluation.average_precision import compute_average_precision
from pipeline.training.linalg import matmul_transposed, solve_ridge
from pipeline.training.preprocessing import DEFAULT_PENALTY


def _run_dense_baseline(training_count, test_count):
    learner = train_step.create_learner(
        [synthetic.generate_videos(count, number) for number, count in synthetic.generate_chunks(training_count)]
    )
    sample_count = np.clip(training_count // train_step.BATCH_SIZE, 3, 24) * train_step.BATCH_SIZE
    dense = train_step.DenseBaseline(train_step.create_learner([synthetic.generate_videos(sample_count, 0)]))
    step_seconds = train_step.time_steps(dense.take_step, dense.learner.loader.iterate_steps(0, train_step.BATCH_SIZE))
    for epoch in range(learner.epoch_count):
        learner.run_epoch(epoch)
    scores = []
    ground_truths = []
    for number, count in synthetic.generate_chunks(test_count):
        videos = synthetic.generate_videos(count, number + 100_000)
        head = learner.heads["concat"]
        x = learner.loader.content_normalizer({"content": videos.content}) * np.float32(learner.gains["concat"])
        scores.append(head.compute_logits(torch.from_numpy(x)))
        ground_truths.append(
            torch.zeros_like(scores[-1]).index_put_(tuple(torch.from_numpy(videos.true).T.flip(0)), torch.tensor(1.0))
        )
    mean_ap = _compute_mean_ap(torch.cat(scores, 1), torch.cat(ground_truths, 1))
    return step_seconds * learner.epoch_count * -(-training_count // train_step.BATCH_SIZE), float(mean_ap)


def _compute_mean_ap(scores, labels):
    """Return the mAP of (concepts, videos) tensors, over the concepts that have a positive."""
    is_relevant = labels.numpy().T > 0
    return float(compute_average_precision(scores.numpy().T, is_relevant)[is_relevant.any(axis=0)].mean())


def _run_ridge_baseline(output, labels, ground_truth):
    """Return the seconds and the mAP of one ridge regression, including reading the stored features."""
    start = time.perf_counter()
    rows = pl.read_parquet(output / "catalog/*.parquet", columns=["id", "test"]).with_row_index("row")
    parts = [
        pl.read_parquet(modality_directory / "*/*.parquet")[modality_directory.name].to_numpy()
        for modality_directory in (output / "features").iterdir()
    ]
    is_test = torch.tensor(rows["test"].to_numpy())
    x = torch.from_numpy(np.hstack(parts))
    x = torch.nn.functional.normalize(x - x[~is_test].mean(0))
    concepts = (
        pl.read_csv(ground_truth, infer_schema=False)["concept"].unique().sort().to_frame().with_row_index("column")
    )

    def read_label_matrix(location):
        pairs = pl.read_csv(location, infer_schema=False).join(rows, on="id").join(concepts, on="concept")
        indices = torch.from_numpy(pairs.select("column", "row").to_numpy().astype(int)).T
        return torch.zeros(len(concepts), len(x)).index_put_(tuple(indices), torch.tensor(1.0))

    x_transposed = x[~is_test].T.contiguous()
    weight = solve_ridge(
        matmul_transposed(x_transposed, x_transposed),
        matmul_transposed(read_label_matrix(labels)[:, ~is_test], x_transposed),
        DEFAULT_PENALTY,
    )
    elapsed = time.perf_counter() - start
    return elapsed, _compute_mean_ap(matmul_transposed(weight, x[is_test]), read_label_matrix(ground_truth)[:, is_test])


def _compare_with_ridge(directory, size):
    """Compare on 29,000 YouTube-8M videos with a fifth of the true pairs. Import time is excluded on both sides."""
    data = DATA / ("yt8m-large" if size > SMOKE_SIZE else "yt8m")
    labels = data / ("labels-scarce.csv" if size > SMOKE_SIZE else "labels-50.csv")
    job = (data / "job.yaml", f"output={directory}", f"labels={labels}")
    pipeline.run(*job, until="duplicates")
    seconds = time_call(lambda: pipeline.run(*job, until="train"))
    ridge_seconds, baseline_map = _run_ridge_baseline(directory, labels, data / "truth.csv")
    result = {
        "ratio": ridge_seconds / seconds,
        "seconds": seconds,
        "map": pipeline.run(*job, until="evaluate")["metrics"]["map"],
    }
    return result | {"ridge_seconds": ridge_seconds, "ridge_map": baseline_map}


def run_benchmark(directory, size):
    training_count = int(100_000 * size)
    test_count = int(20_000 * size)
    job = synthetic.write_job(directory, training_count, test_count)
    import_seconds, train_seconds = (run_webly("run", job, "--until", stage).seconds for stage in ("features", "train"))
    mean_ap = run_webly("run", job, "--until", "evaluate", "--json").result["metrics"]["map"]
    baseline_seconds, baseline_map = _run_dense_baseline(training_count, test_count)
    result = {
        "ratio": baseline_seconds / train_seconds if mean_ap >= baseline_map else 0.0,
        "seconds": train_seconds,
        "map": mean_ap,
    }
    result |= {"baseline_seconds": baseline_seconds, "baseline_map": baseline_map, "import_seconds": import_seconds}
    return result | {"real features": _compare_with_ridge(directory / "real", size)}
