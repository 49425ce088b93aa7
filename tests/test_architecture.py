"""The import order of the packages, and the extension points for stages, sources and encoders."""

import ast
import graphlib
import json

import polars as pl

import pipeline
from pipeline.config import presets
from pipeline.encoders import settings
from pipeline.encoders.spec import compute_encoder_key
from pipeline.readers import registry
from pipeline.stages import runner
from pipeline.stages.stage import Stage
from pipeline.storage.checksums import ChecksumCache
from tests.support import projects
from tests.support.projects import ROOT, export_table, get_computed_counts
from tests.support.toys import counting_stage

# Each top-level module or package may import only those listed before it.
LEAF_MODULES = ["errors", "settings", "progress", "names", "torch_private"]
PACKAGES = [
    "storage",
    "runtime",
    "media",
    "models",
    "encoders",
    "readers",
    "labeling",
    "evaluation",
    "training",
    "config",
    "data",
    "features",
    "stages",
    "apps",
]
IMPORT_ORDER = [*LEAF_MODULES, *PACKAGES, "cli", "__main__"]


def read_imports():
    """Return the names that each module imports, including those inside functions."""
    imports = {}
    for path in (ROOT / "pipeline").rglob("*.py"):
        names = set()
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                names |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, f"{path} has a relative import"
                names |= {f"{node.module}.{alias.name}" for alias in node.names}
        imports[".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")] = names
    return imports


def build_import_graph():
    """Return the modules of `pipeline` that each of its modules imports. Its `__init__` has no entry."""
    imports = read_imports()
    graph = {}
    for module in imports.keys() - {"pipeline"}:
        names = (name for name in imports[module] if name.startswith("pipeline."))
        graph[module] = {name if name in imports else name.rpartition(".")[0] for name in names} - {module}
    return graph


def get_package(module):
    return [*module.split("."), ""][1]


def test_each_package_imports_only_earlier_packages():
    graph = build_import_graph()
    assert set(map(get_package, graph)) == set(IMPORT_ORDER)
    for module, dependencies in graph.items():
        allowed = IMPORT_ORDER[: IMPORT_ORDER.index(get_package(module)) + 1]
        assert not [name for name in dependencies if get_package(name) not in allowed], module


def test_modules_form_no_import_cycle():
    graphlib.TopologicalSorter(build_import_graph()).prepare()  # raises CycleError


def test_only_runtime_imports_ray_and_encoders_and_training_import_no_decoder():
    for module, names in read_imports().items():
        libraries = {name.partition(".")[0] for name in names}
        assert get_package(module) == "runtime" or "ray" not in libraries, module
        assert get_package(module) not in ("encoders", "training") or not libraries & {"av", "decord"}, module
        assert "unittest" not in libraries, module


def test_a_new_stage_is_one_file_and_one_line(table_job, monkeypatch):
    monkeypatch.setattr(runner, "STAGES", [*runner.STAGES, Stage("count", counting_stage, ("catalog",), "counts")])
    assert (
        get_computed_counts(pipeline.status(table_job)) == get_computed_counts(pipeline.run(table_job)) == {"count": 1}
    )
    assert pipeline.run(table_job, until="count")["metrics"]["videos"] == 400
    assert not get_computed_counts(pipeline.run(table_job))
    assert get_computed_counts(pipeline.run(table_job, force="count")) == {"count": 1}
    pipeline.run(table_job, "limit=300")
    assert [item for item in pipeline.clean(table_job)["items"] if item["path"].startswith("counts/")]
    assert len(list(table_job.parent.glob("out/counts/*"))) == 1


def test_a_new_source_is_one_file_and_one_line(table, table_job, monkeypatch):
    monkeypatch.setitem(registry.SOURCES, "arrow", "tests.support.toys.arrow_source:ArrowFiles")
    pl.read_parquet(table_job.parent / "items.parquet").write_ipc(table_job.parent / "items.arrow")
    table_job.write_text(
        table_job.read_text().replace("table: items.parquet", "arrow: items.arrow\nmetadata: items.parquet")
    )
    pipeline.run(table_job, output := f"output={table_job.parent}/new")
    projects.assert_tables_close(export_table(table_job, "scores", output), export_table(table.job, "scores"))


def test_a_new_encoder_is_one_file_and_one_line_and_may_be_a_further_modality(video_job, monkeypatch):
    monkeypatch.setitem(
        settings.BUILT_IN, "brightness", settings.EncoderTraits("tests.support.toys.brightness_encoder:load")
    )
    overrides = ["features.light=brightness", "features.text=false"]
    assert get_computed_counts(pipeline.run(video_job, *overrides))["features.light"] == 36
    assert export_table(video_job, "features", *overrides).columns[4:7] == ["rgb", "audio", "light"]


def test_an_output_keeps_its_defaults_until_it_is_told_to_take_the_latest(video_job, monkeypatch):
    recorded = json.loads((video_job.parent / "out/webly.json").read_text())
    assert recorded["settings"]["features"]["audio"]["windows"] == 3 and not pipeline.status(video_job)["why"]
    monkeypatch.setitem(presets._FEATURES["default"]["audio"], "windows", 2)
    status = pipeline.status(video_job)
    assert not get_computed_counts(status)
    assert "newer ones for audio" in status["notes"][-1]
    assert "defaults=latest" in status["notes"][-1]
    (video_job.parent / "out/webly.json").unlink()
    assert not get_computed_counts(pipeline.run(video_job))
    assert get_computed_counts(pipeline.run(video_job, "defaults=latest", until="features")) == {"features.audio": 36}
    assert not get_computed_counts(pipeline.run(video_job, until="features"))


def test_a_key_does_not_depend_on_what_the_defaults_are():
    class Changed(settings.EncoderSettings):
        windows: int = 2

    keys = [
        compute_encoder_key(ChecksumCache(), "audio", settings_class(encoder="whisper"))
        for settings_class in (settings.EncoderSettings, Changed)
    ]
    assert keys[0] != keys[1]


def test_status_writes_nothing(video_job):
    projects.add_video(video_job.parent, 50)
    before = {path: path.stat().st_mtime_ns for path in video_job.parent.rglob("*")}
    assert get_computed_counts(pipeline.status(video_job))["features.rgb"] == 1
    assert {path: path.stat().st_mtime_ns for path in video_job.parent.rglob("*")} == before
