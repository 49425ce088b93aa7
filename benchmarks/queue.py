"""Two rounds of five annotations per concept on yt8m-large with scarce labels, answered from the ground truth.

The baseline annotates each concept's top-scoring unlabeled videos. `ratio` compares the gains in mAP.
"""

import polars as pl

import pipeline
from benchmarks.real import DATA
from benchmarks.timing import SMOKE_SIZE

_KEY = ["id", "concept"]


def _select_from_queue(job, settings, annotations):
    return pl.DataFrame(pipeline.export(job, "queue", None, *settings, top=5))


def _select_top_unlabeled(job, settings, annotations):
    scores, test_scores, labels = (
        pl.DataFrame(pipeline.export(job, export_kind, None, *settings, all=include_all))
        for export_kind, include_all in (("scores", True), ("scores", False), ("labels", False))
    )
    scores = scores.filter(~pl.col("id").is_in(test_scores["id"].unique().implode()))
    scores = scores.join(labels, on=_KEY, how="anti").join(annotations, on=_KEY, how="anti")
    return scores.sort("score", descending=True).group_by("concept").head(5)


def run_benchmark(directory, size):
    job = DATA / ("yt8m-large" if size > SMOKE_SIZE else "yt8m") / "job.yaml"
    ground_truth = pl.read_csv(job.with_name("truth.csv"), infer_schema=False).select(*_KEY, verdict=pl.lit("right"))
    output = f"output={directory}/out"
    result = {"map": pipeline.run(job, output, quiet=True)["metrics"]["map"]}
    for name, select_pairs in {"gain": _select_from_queue, "baseline_gain": _select_top_unlabeled}.items():
        settings = [output]
        annotations = ground_truth.clear()
        for _ in range(2 if size > SMOKE_SIZE else 1):
            verdicts = (
                select_pairs(job, settings, annotations)
                .select(_KEY)
                .join(ground_truth, on=_KEY, how="left")
                .fill_null("wrong")
            )
            annotations = pl.concat([annotations, verdicts])
            annotations.write_csv(directory / "reviewed.csv")
            settings = [output, f"reviewed={directory}/reviewed.csv"]
            result[name] = pipeline.run(job, *settings, quiet=True)["metrics"]["map"] - result["map"]
    return {"ratio": result["gain"] / result["baseline_gain"]} | result
