"""No job, trial or `clean` replaces or deletes what another job made."""

import os
import shutil
import subprocess

import pytest

import pipeline
from pipeline.config.document import read_document
from pipeline.models import portable
from pipeline.storage.lease import Lease
from tests.support import projects
from tests.support.projects import export_table, get_computed_counts


def read_model(job, name="model"):
    return (job.parent / "out" / name / "model.json").read_text()


@pytest.mark.parametrize("override", ["limit=100", "budget=100", "train.share=0.5"])
def test_a_trial_does_not_replace_the_model_of_the_whole_corpus(table_job, override):
    expected = read_model(table_job)
    result = pipeline.run(table_job, override)
    assert result["model"] == str(table_job.parent / "out/model-trial")
    assert read_model(table_job) == expected != read_model(table_job, "model-trial")
    assert pipeline.search(table_job, "cat", override)
    pipeline.clean(table_job, override)
    assert read_model(table_job) == expected
    assert "train" not in get_computed_counts(pipeline.run(table_job))


def test_a_subset_replaces_a_model_of_a_smaller_or_equally_restricted_corpus(tmp_path):
    steps = [(100, "limit=80"), (100, "limit=60"), (100, "limit=500"), (400, "budget=200"), (400, "budget=150")]
    for video_count, override in steps:
        job = projects.create_table_project(tmp_path, projects.generate_items(video_count))
        assert pipeline.run(job, override)["model"] == str(tmp_path / "out/model")
    assert pipeline.run(job, "limit=100")["model"] == str(tmp_path / "out/model-trial")


def test_a_second_job_file_in_one_output_keeps_the_first_model(table_job):
    expected = read_model(table_job)
    second_job = table_job.with_name("pets.yaml")
    second_job.write_text(table_job.read_text().replace("concepts.txt", "[cat, dog]"))
    assert pipeline.run(second_job)["model"] == str(table_job.parent / "out/model-pets")
    items = pipeline.clean(second_job)["items"]
    assert [item["removed"] for item in items if item["path"].startswith("models/")] == [False]
    assert read_model(table_job) == expected
    assert "train" not in get_computed_counts(pipeline.run(table_job))
    table_job.unlink()
    assert pipeline.run(second_job)["model"] == str(table_job.parent / "out/model")


def test_init_gives_each_job_its_own_output(videos, tmp_path):
    pipeline.init(videos.directory / "videos", job=tmp_path / "job.yaml")
    (tmp_path / "job.yaml").rename(tmp_path / "first.yaml")
    for name in ("job.yaml", "second.yaml"):
        pipeline.init(videos.directory / "videos", job=tmp_path / name)
    outputs = [os.path.basename(read_document(path)["output"]) for path in sorted(tmp_path.iterdir())]
    assert outputs == ["out", "out-2", "out-second"]


def test_reviews_of_two_jobs_have_separate_annotation_files_and_block_clean(table_job):
    second_job = shutil.copy(table_job, table_job.with_name("pets.yaml"))
    for job in (table_job, second_job):
        command = [*projects.WEBLY, "review", job, "--no-open", "--port=0"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
            try:
                assert server.stdout.readline().startswith("http://127.0.0.1")
                with pytest.raises(pipeline.WeblyError, match=f"review.*{server.pid}"):
                    pipeline.clean(job)
            finally:
                server.kill()
    names = [os.path.basename(read_document(job)["reviewed"]) for job in (table_job, second_job)]
    assert names == ["reviewed.csv", "pets-reviewed.csv"]
    assert pipeline.clean(table_job)["shards"]


def test_a_run_that_lost_its_lease_stores_no_model(table_job, monkeypatch):
    from pipeline.stages.train import loop

    def fit_after_takeover(*arguments, fit_model=loop.fit_model):
        shutil.rmtree(table_job.parent / "out/leases")
        return fit_model(*arguments)

    monkeypatch.setattr(loop, "fit_model", fit_after_takeover)
    monkeypatch.setattr(Lease, "renew_if_needed", lambda lease: None)  # which would renew the lease
    with pytest.raises(pipeline.WeblyError, match="another run took over"):
        pipeline.run(table_job, "seed=1")
    assert len(list(table_job.parent.glob("out/models/*/model.json"))) == 1


def test_a_bundle_provides_weights_only_through_its_trusted_settings(videos, tmp_path):
    bundle = shutil.copytree(videos.directory / "out/model", tmp_path / "bundle")
    (bundle / portable.BUNDLED_WEIGHTS_DIRECTORY).mkdir()
    with pytest.raises(pipeline.InputError, match="would run custom code"):
        pipeline.predictor(bundle)
    environment = dict(os.environ)
    settings = portable.open_encoders(str(bundle), trust_code=True)["rgb"]["settings"]
    assert settings["bundle_directory"] == str(bundle / portable.BUNDLED_WEIGHTS_DIRECTORY)
    assert os.environ == environment


@pytest.mark.parametrize("subdirectory", ["", "train"])
def test_init_finds_the_titles_of_an_exported_data_set(videos, tmp_path, subdirectory):
    pipeline.export(videos.job, "dataset", tmp_path / "clips")
    job = tmp_path / "job.yaml"
    result = pipeline.init(tmp_path / "clips" / subdirectory, videos.directory / "concepts.txt", job=job)
    pipeline.run(job, until="labels")
    assert result["notes"] and export_table(job, "labels")["id"].n_unique() == result["videos"] > 20
