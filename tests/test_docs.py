"""The manual's generated blocks are up to date, and its links resolve."""

import re

import pytest

from benchmarks import recording
from benchmarks.__main__ import MODULES
from docs import generate
from pipeline.readers.registry import SOURCES

PAGES = generate.list_pages()
BENCHMARKS_PAGE = generate.ROOT / "docs" / "benchmarks.md"


def read_prose(path):
    """Return a page's text without its code blocks."""
    return re.sub(r"^ *```.*?^ *```", "", path.read_text(), flags=re.DOTALL | re.MULTILINE)


def list_anchors(path):
    """Return the anchors that GitHub derives from a page's headings."""
    headings = re.findall(r"^#+ (.+)", read_prose(path), flags=re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def is_valid_link(source_path, link):
    relative_path, _, anchor = link.partition("#")
    target_path = source_path.parent / relative_path if relative_path else source_path
    return target_path.exists() and (not anchor or anchor in list_anchors(target_path))


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_generated_blocks_are_up_to_date(path):
    assert path.read_text() == generate.render_page(path), "Run `python -m docs.generate`."


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_relative_links_and_anchors_exist(path):
    links = re.findall(r"\]\((?!https?:)([^)\s]+)\)", read_prose(path))
    assert [link for link in links if not is_valid_link(path, link)] == []


def test_pages_cited_in_the_source_exist():
    source_paths = [*generate.ROOT.glob("pipeline/**/*.py"), *generate.ROOT.glob("jobs/*.yaml")]
    links = {link for path in source_paths for link in re.findall(r"docs/\w+\.md(?:#[\w-]+)?", path.read_text())}
    assert [link for link in links if not is_valid_link(generate.ROOT / "README.md", link)] == []


def test_readme_links_to_every_page():
    readme = (generate.ROOT / "README.md").read_text()
    assert [path.name for path in generate.ROOT.glob("docs/*.md") if f"(docs/{path.name})" not in readme] == []


def test_job_reference_lists_every_source():
    page = (generate.ROOT / "docs" / "job.md").read_text()
    assert [name for name in SOURCES if f"| `{name}` |" not in page] == []


def test_every_benchmark_and_record_has_a_section():
    names = set(re.findall(r"<!-- generated: measurement ([\w-]+)", BENCHMARKS_PAGE.read_text()))
    assert names == MODULES.keys() | recording.read_measurements().keys()


def test_recording_replaces_one_record_and_its_section(tmp_path, monkeypatch):
    previous_measurements = recording.read_measurements()
    monkeypatch.setattr(recording, "MEASUREMENTS_PATH", tmp_path / "measurements.yaml")
    monkeypatch.setattr(recording, "_describe_hardware", lambda: "one test core")
    monkeypatch.setattr(recording, "_describe_code", lambda: "a test commit")
    recording.write_measurements(previous_measurements)

    recording.record_measurement("catalog", 0.5, {"ratio": 12345.0, "small": {"seconds": 2.5}})

    page = generate.render_page(BENCHMARKS_PAGE)
    assert "| ratio | 12,345 |" in page
    assert "| small | 2.5 |" in page
    assert "`python -m benchmarks catalog --size 0.5`. Hardware: one test core." in page
    assert recording.read_measurements() | {"catalog": None} == previous_measurements | {"catalog": None}
