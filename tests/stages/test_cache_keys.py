"""Any sequence of edits, runs and cleans gives the model of a fresh run."""

import numpy as np
import polars as pl
import pytest

import pipeline
from tests.support import projects

OVERRIDES = {
    "seed": ["0", "1"],
    "noise": ["null", "0.3"],
    "limit": ["null", "150"],
    "holdout": ["0.2", "0.3"],
    "train.hyperparameters.head_weight": ["1", "2"],
    "train.method": ["auto", "auto", "batch"],
    "features.sound": ["true", "false"],
}


class Project:
    def __init__(self, directory, seed, shift=0.0):
        self.directory = directory
        self.random = np.random.default_rng(seed)
        self.shift = shift
        self.table = projects.generate_items(200, seed, shift=shift).drop("split")
        self.next_index = 200
        self.synonyms = dict.fromkeys(projects.ANIMALS, "")
        self.annotations = []
        self.overrides = {"holdout": "0.2"}

    def add_videos(self):
        added = projects.generate_items(30, self.next_index, self.next_index, self.shift).drop("split")
        self.table = pl.concat([added, self.table])
        self.next_index += 30

    def remove_videos(self):
        self.table = self.table.filter(self.random.random(len(self.table)) > 0.15)

    def replace_features(self):
        noise = self.random.standard_normal((len(self.table), 16)) * (self.random.random((len(self.table), 1)) < 0.1)
        self.table = self.table.with_columns(look=self.table["look"].to_numpy() + noise.astype(np.float32))

    def edit_titles(self):
        is_edited = pl.Series(self.random.random(len(self.table)) < 0.1)
        self.table = self.table.with_columns(title=pl.when(is_edited).then(pl.lit("A pet")).otherwise("title"))

    def edit_synonyms(self):
        self.synonyms[self.random.choice(projects.ANIMALS)] = self.random.choice(["pet", "toy"])

    def add_annotations(self):
        for video_id in self.random.choice(self.table["id"], 5):
            self.annotations.append(f"{video_id},cat,{self.random.choice(['right', 'wrong'])}\n")

    def edit_settings(self):
        setting = self.random.choice(list(OVERRIDES))
        self.overrides[setting] = self.random.choice(OVERRIDES[setting])

    def apply_random_edit(self):
        data_edits = [self.add_videos, self.remove_videos, self.replace_features, self.edit_titles]
        self.random.choice([*data_edits, self.edit_synonyms, self.add_annotations, self.edit_settings])()

    def write_files(self):
        """Return the job file and its overrides."""
        job = projects.create_table_project(self.directory, self.table, "reviewed: reviewed.csv\n")
        job.write_text(
            job.read_text().replace("concepts.txt", "concepts.csv").replace("shard_size: 50", "shard_size: 80")
        )
        rows = "".join(f"{name},{synonym}\n" for name, synonym in self.synonyms.items())
        (self.directory / "concepts.csv").write_text("concept,synonyms\n" + rows)
        (self.directory / "reviewed.csv").write_text("id,concept,verdict\n" + "".join(self.annotations))
        return job, *(f"{setting}={value}" for setting, value in self.overrides.items())


def compute_scores(job, *overrides):
    pipeline.run(job, *overrides, quiet=True)
    return projects.export_table(job, "scores", *overrides)


def assert_close(actual, expected):
    assert actual.select("id", "concept").equals(expected.select("id", "concept"))
    np.testing.assert_allclose(actual["score"], expected["score"], atol=0.005)


@pytest.mark.parametrize("seed", range(2))
def test_edits_runs_and_cleans_give_the_model_of_a_fresh_run(tmp_path, seed):
    project = Project(tmp_path, seed)
    for step in range(4):
        for _ in range(2):
            project.apply_random_edit()
        job = project.write_files()
        assert_close(compute_scores(*job), compute_scores(*job, f"output={tmp_path}/fresh-{step}"))
        if project.random.random() < 0.5:
            pipeline.clean(*job, yes=True)


def test_adaptation_after_a_clean_of_its_source_gives_the_model_of_a_fresh_run(tmp_path):
    source = Project(tmp_path / "source", 0)
    source.overrides = {}
    compute_scores(*source.write_files())
    source.remove_videos()
    source.add_videos()
    compute_scores(*source.write_files())
    target = Project(tmp_path / "target", 1, shift=0.5)
    target.overrides |= {"adapt.source": tmp_path / "source/job.yaml", "adapt.method": "asvm"}
    compute_scores(*target.write_files())
    pipeline.clean(*source.write_files(), yes=True)
    target.add_annotations()
    job = target.write_files()
    assert_close(compute_scores(*job), compute_scores(*job, f"output={tmp_path}/fresh"))
