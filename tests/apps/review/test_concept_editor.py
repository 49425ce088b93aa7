import json
import random

import polars as pl
from playwright.sync_api import expect

import pipeline
from pipeline.apps.commands.reading import open_run_results
from pipeline.apps.review.match_preview import MatchSample
from pipeline.config.loading import load_job
from pipeline.data.catalog.catalog import Catalog
from pipeline.labeling.exact import WordMatcher
from pipeline.readers.concepts import Concept
from pipeline.storage.output import Output
from tests.support.projects import ANIMALS, export_table

expect.set_options(timeout=60_000)


def get_error(app, path, body):
    status, content = app.send_request(f"/api/{path}", body)
    assert status == 400, content
    return json.loads(content)["error"]


def save_edit(page, title):
    """Confirm the open preview with a double click, and wait for the page to show the result."""
    expect(page.locator("#concept-edit h2")).to_have_text(title)
    with page.expect_response("**/api/overview*"):
        page.get_by_role("button", name="Save the change").dblclick()
    expect(page.locator("dialog")).to_have_count(0)


def test_concepts_in_a_job_file_are_edited_and_each_edit_is_undone(table_job, start_app, open_tab):
    table_job.write_text(table_job.read_text().replace("concepts.txt", "[cat, dog, horse, zebra]  # mine"))
    page = open_tab(start_app(table_job).url + "#concept=cat")
    original = table_job.read_bytes()
    titles = pl.read_parquet(table_job.with_name("items.parquet")).filter(split="train")["title"]
    definition = page.locator("#definition dl")

    page.get_by_text("Edit this concept").click()
    page.get_by_label("Phrases").fill("cat toy, <b>yarn</b>")
    page.get_by_role("button", name="Add as exclusions").dblclick()
    expect(page.locator("#lost-matches h3")).to_contain_text(f"{titles.str.contains('cat toy').sum()} training videos")
    save_edit(page, "Add the exclusions “cat toy” and “<b>yarn</b>” to “cat”")
    expect(definition.locator(".phrase")).to_have_text(["cat toy×", "<b>yarn</b>×"])
    page.get_by_label("Phrases").fill("Cat  Toy")
    page.get_by_role("button", name="Add as exclusions").click()
    expect(page.locator("#error")).to_contain_text("already has")
    page.get_by_role("button", name="Remove the exclusion cat toy").click()
    expect(page.locator("#gained-matches h3")).to_contain_text("would then match")
    save_edit(page, "Remove the exclusion “cat toy” from “cat”")
    expect(definition.locator(".phrase")).to_have_count(1)
    page.get_by_label("Description").fill("A small pet")
    page.keyboard.press("Enter")
    save_edit(page, "Change the description of “cat”")
    expect(definition).to_contain_text("A small pet")
    page.get_by_label("Name", exact=True).fill("feline")
    page.keyboard.press("Enter")
    expect(page.locator("#concept-edit")).to_contain_text("No video gains or loses a match")
    save_edit(page, "Rename “cat” to “feline”")
    expect(page.locator("#view h2")).to_have_text("feline")
    expect(page.locator("#best .card").first).to_be_visible()

    page.get_by_role("link", name="Concepts", exact=True).click()
    names = page.locator("#editor-rows li > a")
    page.get_by_label("New concept").fill("not dog")
    page.keyboard.press("Enter")
    expect(page.locator("#error")).to_contain_text("is a query")
    page.get_by_label("New concept").fill("toy")
    page.keyboard.press("Enter")
    save_edit(page, "Add the concept “toy”")
    expect(page.locator("#rows")).to_contain_text("not trained yet")
    page.get_by_label("Select horse").check()
    page.get_by_label("Select zebra").check()
    page.get_by_label("Group of 2 selected concepts").fill("equine")
    page.keyboard.press("Enter")
    save_edit(page, "Move 2 concepts to the group “equine”")
    expect(page.get_by_role("link", name="equine")).to_have_count(2)
    page.get_by_role("button", name="Edit dog").click()
    page.get_by_role("button", name="Remove the concept").click()
    save_edit(page, "Remove the concept “dog”")
    expect(names).to_have_text(["feline", "horse", "zebra", "toy"])
    assert "group: equine}, toy]  # mine" in table_job.read_text()

    pipeline.report(table_job)
    report = open_tab(table_job.with_name("out").joinpath("report.html").as_uri() + "#concept=feline")
    expect(report.locator("#definition")).to_contain_text("Synonymscat")
    expect(report.locator("#definition")).to_contain_text("A small pet")
    expect(report.locator("#definition button:enabled, #definition summary")).to_have_count(0)
    report.close()

    page.reload()
    page.get_by_role("link", name="equine").first.click()
    expect(names).to_have_text(["horse", "zebra"])
    page.get_by_role("link", name="Concepts", exact=True).click()
    for _ in range(7):
        page.keyboard.press("u")
    expect(page.locator("#notice")).to_contain_text("Undone: Added the exclusions")
    expect(names).to_have_text(list(ANIMALS))
    assert table_job.read_bytes() == original


def test_a_rename_and_a_removal_lose_nothing(table_job, start_app):
    labels = export_table(table_job, "labels")
    labels.write_csv(table_job.with_name("labels.csv"))
    table_job.write_text(table_job.read_text() + "labels: labels.csv\n")
    pipeline.run(table_job)
    app = start_app(table_job)
    reviewed = table_job.with_name("reviewed.csv")
    app.annotate_pair("i1", "dog", "right")
    removal = app("concepts", {"action": "remove", "concept": "dog"})
    pipeline.status(table_job)  # `reviewed` names none of the job's concepts now
    app("concepts/undo", removal)
    assert "already undone" in get_error(app, "concepts/undo", removal)
    app.annotate_pair("i4", "cat", "right")
    overview = app("overview")
    app("threshold", {"model": overview["modelKey"], "concept": "cat", "threshold": 0.6})
    saved = app("threshold", concept="cat")
    original = reviewed.read_bytes()

    rename = {"action": "rename", "concept": "cat", "text": "feline", "keepsSynonym": False}
    assert "`labels`" in app("concepts/preview", rename)["effects"][-2]
    app("concepts/undo", app("concepts", rename))
    assert reviewed.read_bytes() == original and app("overview") == overview
    renamed = app("concepts", rename)
    assert reviewed.read_bytes() == original.replace(b"cat", b"feline")
    app.annotate_pair("i8", "cat", "right")  # from a tab that has not been reloaded
    content = table_job.with_name("concepts.txt").read_bytes()
    assert "reviewed.csv was changed after this edit" in get_error(app, "concepts/undo", renamed)
    assert table_job.with_name("concepts.txt").read_bytes() == content

    app("concepts", {"action": "remove", "concept": "dog"})
    page = app("concept", concept="feline")
    assert page["annotationCount"] == 2 and page["ap"] == overview["concepts"][0]["ap"]
    assert app("explanation", id="i4", concept="feline")["score"] == 1
    assert app("timeline", id="i4", concept="feline") and app("questions")["questions"]
    assert app("threshold", concept="feline")["target"] == saved["target"]
    assert {card["id"] for card in app("search", text="feline")["examples"][:2]} == {"i4", "i8"}

    header = "id,concept,verdict,annotated_at,webly_job,webly_report"  # of a report from before the rename
    table_job.with_name("saved.csv").write_text(f"{header}\ni8,cat,wrong,2100-01-01T00:00:00Z,job.yaml,\n")
    assert pipeline.run(table_job)["metrics"]["map"] > 0.9
    assert export_table(table_job, "labels").filter(concept="feline")["id"].equals(labels.filter(concept="cat")["id"])
    assert pl.read_csv(reviewed).filter(id="i8").rows() == [("i8", "feline", "wrong")]
    thresholds = json.loads(table_job.with_name("out").joinpath("model/thresholds.json").read_text())
    assert thresholds["concepts"]["feline"]["target"] == saved["target"]
    assert app("concepts", {"concept": "dog"}) and app("concept", concept="dog")["annotationCount"] == 1


def test_a_model_is_found_after_its_job_s_list_of_concepts_changes(table_job):
    table_job.write_text(table_job.read_text().replace("concepts.txt", "[cat, dog, horse, zebra]"))
    pipeline.run(table_job)
    table_job.write_text(table_job.read_text().replace("cat, dog", "toy, dog"))
    with open_run_results(load_job(table_job)) as run:
        assert run.model_columns.to_list() == [None, 1, 2, 3] and run.is_untrained == [True, False, False, False]


def test_a_preview_finds_the_matches_of_a_whole_run(tmp_path):
    generator = random.Random(0)
    words = ["play", "Playing", "station", "Cello", "cellos", "the", "Who", "dying", "die", "C++", "Café", "II", "2"]
    words += ["Lieder", "für", "Lied", "игры", "игра", "Mercury", "planet", "You", "Tube"]
    titles = [generator.choice([" ", "", " #"]).join(generator.choices(words, k=3)) for _ in range(1500)]
    pl.DataFrame({"id": range(len(titles)), "title": titles}).write_csv(tmp_path / "metadata.csv")
    settings = {"metadata": tmp_path / "metadata.csv", "output": tmp_path / "out"}
    pipeline.run(settings, until="catalog")
    job = load_job(settings)
    catalog = Catalog.load(Output(job.output), job)
    sample = MatchSample(catalog, job.matcher)
    row_ids = catalog.resolve_ids(pl.Series(map(str, range(len(titles)))))["place"]
    names = [*words, "PlayStation", "playing cello", "The Who", "youtube", "Mercury (planet)", "Mercury (metal)"]
    for name in names:
        concept = Concept(name, tuple(generator.sample(names, generator.randint(0, 1))), (generator.choice(words),))
        concepts = [concept, *(Concept(other) for other in names[-2:] if other != name and "(" in name)]
        matches = WordMatcher(concepts)(pl.DataFrame({"title": titles})).filter(pl.col("confidence") > 0, concept=0)
        assert sample.find_matches(concept, concepts) == set(row_ids.gather(matches["row"])), concept
