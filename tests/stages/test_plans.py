"""What `clean` keeps of a plan, which model a reader resolves, and that readers write nothing."""

import pytest

import pipeline
from pipeline.stages import runner
from pipeline.stages.stage import Stage, StagePlan
from pipeline.storage.artifact import ManifestEntry, write_bytes
from tests.support import projects


def list_mtimes(directory):
    return {path: path.stat().st_mtime_ns for path in directory.rglob("*") if path.is_file()}


def test_clean_keeps_the_artifacts_that_a_plan_lists_and_not_those_that_it_only_opens(table_job, monkeypatch):
    listed, opened = (f"fitted/{digit * 16}" for digit in "12")

    class TwoArtifacts:
        def plan_stage(self, context):
            context.output.open_artifact(opened, ManifestEntry)
            return StagePlan(None, [context.output.open_artifact(listed, ManifestEntry)])

        def execute_stage(self, context, plan, writer):
            for directory in (listed, opened):
                artifact = context.output.open_artifact(directory, ManifestEntry)
                artifact.put_entry("data", write_bytes(artifact.directory, "data", "bin", b"content"))
            return plan

    monkeypatch.setattr(runner, "STAGES", [*runner.STAGES, Stage("two", TwoArtifacts(), ())])
    pipeline.run(table_job)
    assert [item["path"] for item in pipeline.clean(table_job, yes=True)["items"]] == [opened]
    assert list((table_job.parent / "out" / listed).glob("data-*")) and not (table_job.parent / "out" / opened).exists()


@pytest.mark.parametrize(
    "overrides", [[], ["fusion=bcrf"], ["index=true"], ["matcher.method=topic", "features.text=false"]]
)
def test_clean_removes_nothing_that_the_job_has_just_computed(tmp_path, overrides):
    job = projects.create_table_project(tmp_path, projects.generate_items(400))
    pipeline.run(job, *overrides)
    assert pipeline.clean(job, *overrides, yes=True)["items"] == []
    assert not projects.get_computed_counts(pipeline.run(job, *overrides))


def test_a_job_with_a_given_model_stores_no_scores_and_clean_removes_earlier_ones(table, tmp_path):
    videos = projects.generate_items(110, seed=5).drop("title", "split")
    job = projects.create_table_project(tmp_path, videos.head(100))
    job.write_text(f"table: items.parquet\nmodel: {table.job.parent / 'out/model'}\n")
    assert projects.get_computed_counts(pipeline.run(job))["scores"] == 100
    videos.write_parquet(tmp_path / "items.parquet")
    assert projects.get_computed_counts(pipeline.run(job))["scores"] == 10
    assert not (tmp_path / "out/scores").exists()
    write_bytes(str(tmp_path / "out/scores" / ("0" * 16)), "000000", "parquet", b"of release 0.2.0")
    pipeline.clean(job)
    assert not (tmp_path / "out/scores").exists()
    assert len(projects.export_table(job, "scores")) == 440


def test_search_finds_the_published_model_after_the_labels_file_is_deleted(table_job):
    labels = table_job.with_name("labels.csv")
    pipeline.export(table_job, "labels", labels)
    pipeline.run(table_job, f"labels={labels}")
    expected = pipeline.search(table_job, "cat", f"labels={labels}")
    labels.unlink()
    assert pipeline.search(table_job, "cat", f"labels={labels}") == expected


def test_search_and_exports_write_nothing_to_the_output(table_job):
    expected = list_mtimes(table_job.parent)
    pipeline.search(table_job, "cat")
    for export_kind in ("labels", "scores", "selection", "features", "duplicates", "failures", "dataset"):
        pipeline.export(table_job, export_kind)
    pipeline.export(table_job, "queue", top=5)  # a sixth question is a random check, which is recorded
    assert list_mtimes(table_job.parent) == expected
