import os

import pytest

from pipeline import InputError
from pipeline.config.loading import load_job
from tests.support.projects import ROOT

BASE = "videos: clips\nconcepts: concepts.txt\n"


@pytest.fixture
def load_job_text(tmp_path):
    def load_job_text(text, *overrides):
        (tmp_path / "job.yaml").write_text(text)
        return load_job(tmp_path / "job.yaml", overrides)

    return load_job_text


def test_paths_are_relative_to_the_file_and_overrides_to_the_working_directory(load_job_text, tmp_path):
    job = load_job_text(BASE, "output=007", "train.method=mmco", "features.rgb.frames=4")
    assert (job.source.location, job.output) == (str(tmp_path / "clips"), os.path.abspath("007"))
    assert (job.train.method, job.features["rgb"].frames, job.features["rgb"].encoder) == ("mmco", 4, "siglip2")


@pytest.mark.parametrize("line", ["matcher: {imagenet: true}", "features: {rgb: {weights: own.pth}}"])
def test_settings_that_only_vgg_takes_choose_it(load_job_text, line):
    assert load_job_text(f"{BASE}{line}\n").features["rgb"].encoder == "vgg16"


def test_each_preset_value_can_be_overridden(load_job_text):
    job = load_job_text(BASE + "preset: paper\nfeatures: {motion: xclip, audio: false}\n")
    assert {name: settings.encoder for name, settings in job.features.items()} == {"rgb": "vgg16", "motion": "xclip"}
    assert (job.decoder, job.train.method, job.text.hidden, job.text.widths) == ("decord", "mmco", 4096, 8)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (BASE + "ouput: x", "Did you mean 'output'"),
        (BASE + "train: {methd: auto}", "train: unknown key 'methd'. Did you mean 'method'"),
        (BASE + "train: {method: best}", "train.method: .* not 'best'"),
        (BASE + "features: {rbg: false}", "Did you mean 'rgb'"),
        (BASE + "table: items.parquet", "one source"),
        (BASE + "limit: 0", "limit"),
        ("concepts: c.txt", "no source"),
        (BASE + "features: {motion: false}\nfeatures: {audio: false}", "the key 'features' is repeated"),
        ("- videos", "not a job file"),
        ("videos: [", "not valid YAML"),
    ],
)
def test_an_invalid_job_raises_a_specific_error(load_job_text, text, message):
    with pytest.raises(InputError, match=message):
        load_job_text(text)


def test_credentials_in_a_uri_are_refused_and_not_repeated(load_job_text):
    with pytest.raises(InputError, match="credentials") as error:
        load_job_text(BASE, "output=s3://key:hunter2@bucket/out")
    assert "hunter2" not in str(error.value)


@pytest.mark.parametrize("path", sorted((ROOT / "jobs").glob("*.yaml")), ids=lambda path: path.name)
def test_the_bundled_job_files_load(path):
    assert load_job(path, with_output=False).source


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("k0: &k0 [x, x]\n" + "".join(f"k{n + 1}: &k{n + 1} [*k{n}, *k{n}]\n" for n in range(40)), "aliases expanded"),
        ("k0: &k0 {a: 1}\n" + "".join(f"k{n + 1}: &k{n + 1} {{<<: [*k{n}, *k{n}]}}\n" for n in range(40)), "aliases"),
        ("train: &cycle {train: *cycle}", "aliases expanded"),
        ("train: " + "[" * 5000, "nested more than 20"),
        ("#" * 2_000_001, "over 2,000,000 bytes"),
    ],
    ids=["aliases", "merges", "cycle", "depth", "size"],
)
def test_a_job_file_past_a_limit_is_refused_by_name(tmp_path, text, message):
    (tmp_path / "large.yaml").write_text(text)
    with pytest.raises(InputError, match=f"large.yaml.*{message}"):
        load_job(tmp_path / "large.yaml")


def test_a_syntax_error_does_not_quote_a_secret(tmp_path):
    (tmp_path / "job.yaml").write_text(f"output: s3://{'K' * 40}:abc/SECRET@bucket/out: x\n")
    with pytest.raises(InputError, match="not valid YAML.*line 1") as error:
        load_job(tmp_path / "job.yaml")
    assert "SECRET" not in str(error.value)
