import json
import random

import numpy as np
import polars as pl
import pytest

import pipeline
from pipeline.errors import InputError, format_count
from tests.support import projects
from tests.support.projects import ANIMALS, run_webly


def test_concrete_nouns_rank_first_with_their_variants_and_no_boilerplate(tmp_path):
    generator = np.random.default_rng(0)
    objects = ["hot air balloon", "hot air balloons", "HotAirBalloon", "kayak", "Kayaks", "giraffe"]
    boilerplate = ["Official Video", "unbelievable", "part 2", "in the evening", "you won't believe", "HD trailers"]
    rows = [
        (f"v{n}", f"{generator.choice(objects)} - {generator.choice(boilerplate)}", f"u{n % 90}") for n in range(300)
    ]
    rows += [(f"w{n}", "My hedgehog", "one uploader") for n in range(200)]
    table = pl.DataFrame(rows, ["id", "title", "uploader"], orient="row")
    table.write_ndjson(tmp_path / "titles.jsonl")
    suggestions = pipeline.suggest({"metadata": str(tmp_path / "titles.jsonl"), "output": str(tmp_path / "out")})
    best = {row["concept"].removesuffix("s"): row for row in suggestions[:3]}
    assert best.keys() == {"hot air balloon", "kayak", "giraffe"}
    assert "hotairballoon" in best["hot air balloon"]["synonyms"]
    kayaks = table.filter(pl.col("title").str.contains("(?i)kayak"))
    assert (best["kayak"]["videos"], best["kayak"]["uploaders"]) == (len(kayaks), kayaks["uploader"].n_unique())
    assert not [
        row for row in suggestions if {"official", "video", "trailers", "hedgehog"} & set(row["concept"].split())
    ]


def suggest_from_templates(directory, weights, templates, video_count):
    """Return the suggested names for titles that put a weighted random subject into a random template."""
    generator = random.Random(0)
    subjects = generator.choices(list(weights), list(weights.values()), k=video_count)
    titles = [generator.choice(templates).format(subject) for subject in subjects]
    pl.DataFrame({"id": [f"v{n}" for n in range(video_count)], "title": titles}).write_csv(directory / "titles.csv")
    suggestions = pipeline.suggest(
        {"metadata": str(directory / "titles.csv"), "output": str(directory / "out")}, top=40
    )
    return [row["concept"] for row in suggestions]


def test_a_phrase_that_only_adds_filler_is_merged_and_jargon_outranks_filler(tmp_path):
    templates = ["Finally landed a {}", "{} attempt", "clean {}", "{} slow motion", "perfect {} today", "my first {}"]
    names = suggest_from_templates(tmp_path, {"kickflip": 40, "heelflip": 20, "ollie": 17}, templates, 120)
    assert set(names[:3]) == {"kickflip", "heelflip", "ollie"} and "finally landed" in names
    assert not [name for name in names[3:] if set(name.split()) & set(names[:3])]


def test_a_kind_of_a_concept_is_a_concept_of_its_own(tmp_path):
    kinds = ["ice hockey", "field hockey", "table tennis", "electric guitar", "american football", "line dance"]
    weights = dict.fromkeys(kinds, 2) | {kind.split()[1]: 4 for kind in kinds}
    names = suggest_from_templates(tmp_path, weights, ["{}", "awesome {}", "{} basics", "weekend {}"], 400)
    assert set(weights) <= set(names) and {name for name in names if " " in name} == set(kinds)


def test_from_no_concepts_to_a_model(video_job):
    directory = video_job.parent
    video_job.write_text(video_job.read_text().replace("concepts: concepts.txt\ntruth: truth.csv\n", ""))
    assert "suggest" in run_webly("run", video_job).stderr
    pipeline.run(video_job, until="features")
    suggestions = json.loads(run_webly("suggest", video_job, "--json", "--write", directory / "found.csv").stdout)
    assert all(row["coherence"] > 0.3 for row in suggestions if row["concept"].endswith(" wall"))
    assert len(suggestions) >= 3
    with pytest.raises(InputError, match="already exists"):
        pipeline.suggest(video_job, write=directory / "found.csv")
    stdout = run_webly("run", video_job, "--until", "labels").stdout
    assert all(row["concept"] in stdout for row in suggestions)
    pipeline.run(video_job)
    assert set(pipeline.predictor(directory / "out").concepts) == {row["concept"] for row in suggestions}
    assert projects.pop_encoded_counts(directory)["rgb"] == 0


def test_a_job_may_be_a_dict_with_a_list_of_concepts(table, tmp_path):
    job = {"table": table.directory / "items.parquet", "concepts": list(ANIMALS), "output": tmp_path / "out"}
    job |= {"features": {"text": False}, "shard_size": 50}
    pipeline.run(job)
    scores = pl.DataFrame(pipeline.export(job, "scores")).sort("id", "concept")
    projects.assert_tables_close(scores, pl.DataFrame(pipeline.export(table.job, "scores")).sort("id", "concept"))


def test_the_version_and_singulars():
    assert run_webly("--version").stdout.split()[-1][0].isdigit()
    assert [format_count(n, "row[s] [is|are]") for n in (1, 1200)] == ["1 row is", "1,200 rows are"]
