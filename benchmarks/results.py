"""Test mAP against the baselines, and the ablation, on the data sets in ../shared/data.

Set WEBLY_BENCHMARK_OUTPUTS to a directory to keep the extracted features and the models between runs.
"""

import functools
import os
from pathlib import Path

import numpy as np
import polars as pl

import pipeline
from benchmarks import real
from benchmarks.baselines import StoredJob
from benchmarks.real import DATA
from benchmarks.timing import SMOKE_SIZE

CLIP_SETS = ("jhmdb", "msrvtt", "esc50")
_SMOKE_OVERRIDES = ("features.rgb.frames=1", "features.motion=false", "features.audio=false", "features.text=false")
FOLD_COUNT = 3
SUBSET_SIZES = (1, 2, 5)
FEATURE_SETS = {
    "yt8m 50": ("yt8m",),
    "yt8m 80": ("yt8m", f"labels={DATA}/yt8m/labels-80.csv"),
    "yt8m-large": ("yt8m-large",),
    "div400": ("div400",),
}
ABLATIONS = {
    **{f"`{name}`": f"train.without=[{name}]" for name in ("zero-shot", "competition", "refinement")},
    "The text modality": "features.text=false",
    "The sentence model, replaced by the TextCNN": "features.text.encoder=textcnn",
}


def label_columns(columns, rows):
    """Return each list in `rows` as a dict by column name, with three decimals and None for NaN."""
    return {
        label: {name: None if np.isnan(value) else round(value, 3) for name, value in zip(columns, row, strict=True)}
        for label, row in rows.items()
    }


class Experiments:
    """Every method returns test APs by concept, as a mean over folds, with NaN for a concept that was not run."""

    def __init__(self, output_directory, fold_count, *overrides):
        self.output_directory = output_directory
        self.fold_count = fold_count
        self.overrides = overrides

    def list_jobs(self, name):
        """Return the job file and the overrides of each fold."""
        if name == "long":
            return [(real.create_long_video_job(self.output_directory / name),)]
        directory, *overrides = FEATURE_SETS.get(name, (name,))
        job = (
            DATA / directory / "job.yaml",
            f"output={self.output_directory / directory}",
            *overrides,
            *self.overrides,
        )
        if name in FEATURE_SETS:
            return [job]
        return [(*job, f"splits={DATA}/{name}/splits-{fold}.csv") for fold in range(self.fold_count)]

    @functools.cache  # noqa: B019
    def load_job(self, job):
        pipeline.run(*job, until="duplicates", quiet=True)
        return StoredJob.load(*job)

    def _run_job(self, job, overrides, columns):
        stored = self.load_job(job)
        concepts = [stored.concepts[column] for column in columns]
        if len(concepts) < len(stored.concepts):
            concepts_path = self.output_directory / "subset.txt"
            concepts_path.write_text("\n".join(concepts))
            overrides = (*overrides, f"concepts={concepts_path}")
        pipeline.run(*job, *overrides, until="train", quiet=True)
        scores = pl.DataFrame(pipeline.export(job[0], "scores", None, *job[1:], *overrides)).pivot(
            "concept", index="id"
        )
        scores = pl.DataFrame({"id": stored.video_ids[stored.is_test]}).join(
            scores, "id", "left", maintain_order="left"
        )
        scores = scores.with_columns(pl.lit(0.0).alias(name) for name in concepts if name not in scores.columns)
        aps = stored.compute_aps(scores.select(concepts).fill_null(0).to_numpy(), columns)
        print(job[0].parent.name, *job[2:], *overrides, np.nanmean(aps), flush=True)
        return aps

    def list_subsets(self, name, size):
        """Return (job, columns): all concepts on each fold, or one random subset of `size` on each."""
        jobs = self.list_jobs(name)
        concept_count = len(self.load_job(jobs[0]).concepts)
        if size is None:
            return [(job, np.arange(concept_count)) for job in jobs]
        order = np.tile(np.random.default_rng(size).permutation(concept_count), 2)
        return [(job, np.sort(order[fold * size : (fold + 1) * size])) for fold, job in enumerate(jobs)]

    def _average_folds(self, name, size, compute_aps):
        subsets = self.list_subsets(name, size)
        aps = np.ma.masked_all((len(subsets), len(self.load_job(subsets[0][0]).concepts)))
        for fold, (job, columns) in enumerate(subsets):
            aps[fold, columns] = np.ma.masked_invalid(compute_aps(job, columns))
        return aps.mean(0).filled(np.nan)

    @functools.cache  # noqa: B019
    def run_webly(self, name, *overrides, size=None):
        return self._average_folds(name, size, lambda job, columns: self._run_job(job, overrides, columns))

    def run_baseline(self, name, score):
        return self._average_folds(name, None, lambda job, _: self.load_job(job).compute_aps(score(self.load_job(job))))

    def run_zero_shot(self, name, size=None):
        """Return the better of zero-shot without and with a softmax, chosen on the test videos."""

        def compute_aps(variant, job, columns):
            variants = self.load_job(job).score_zero_shot(columns)
            return self.load_job(job).compute_aps(variants[variant], columns) if variants else np.nan

        results = [self._average_folds(name, size, functools.partial(compute_aps, variant)) for variant in (0, 1)]
        return max(results, key=np.nansum)


def compute_map(aps, columns=slice(None)):
    return np.nan if np.isnan(aps[columns]).all() else np.nanmean(aps[columns])


def _run_smoke_test(output_directory):
    """Call each kind of experiment once, on a few clips."""
    experiments = Experiments(output_directory, 1, "limit=16", *_SMOKE_OVERRIDES)
    webly_map = compute_map(experiments.run_webly("msrvtt"))
    ridge_map = compute_map(experiments.run_baseline("msrvtt", StoredJob.score_ridge))
    return {"ratio": webly_map / compute_map(experiments.run_zero_shot("msrvtt")), "ridge": ridge_map}


def run_benchmark(output_directory, size):
    if size <= SMOKE_SIZE:
        return _run_smoke_test(output_directory)
    experiments = Experiments(Path(os.environ.get("WEBLY_BENCHMARK_OUTPUTS", output_directory)), FOLD_COUNT)
    run_webly = experiments.run_webly
    video_sets = (*CLIP_SETS, "long")

    def compute_maps(methods, sets, columns=slice(None)):
        return {label: [compute_map(method(name), columns) for name in sets] for label, method in methods.items()}

    main_methods = {"webly": run_webly, "Zero-shot": experiments.run_zero_shot}
    ridge = {"Ridge regression": lambda name: experiments.run_baseline(name, StoredJob.score_ridge)}
    solvers = {
        "`mmco`": lambda name: run_webly(name, "train.method=mmco"),
        "`online-well`": lambda name: run_webly(name, "train.method=online-well"),
    }
    videos = compute_maps(main_methods | ridge, video_sets)
    reserved = compute_maps(main_methods, video_sets, slice(2, None, 3))
    subsets = {
        f"{label}, {size} concept{'s' * (size > 1)}": [compute_map(method(name, size=size)) for name in CLIP_SETS[:2]]
        for size in SUBSET_SIZES
        for label, method in main_methods.items()
    }
    solver_maps = compute_maps({"`auto`": run_webly} | solvers, CLIP_SETS)
    ablation = {
        label: [compute_map(run_webly(name, override)) - compute_map(run_webly(name)) for name in CLIP_SETS]
        for label, override in ABLATIONS.items()
    }
    return {
        "ratio": np.nanmin(np.divide(videos["webly"], videos["Zero-shot"])),
        "videos": label_columns(video_sets, videos),
        "reserved": label_columns(video_sets, reserved),
        "subsets": label_columns(CLIP_SETS[:2], subsets),
        "solvers": label_columns(CLIP_SETS, solver_maps),
        "ablation": label_columns(CLIP_SETS, ablation),
        "features": label_columns(FEATURE_SETS, compute_maps({"webly": run_webly}, FEATURE_SETS)),
    }
