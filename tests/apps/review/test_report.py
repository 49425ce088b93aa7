import csv

import polars as pl
import pytest
from playwright.sync_api import expect

import pipeline
from tests.support import browsers, projects
from tests.support.projects import export_table, get_computed_counts

SCRIPT = "</script><script>document.title='ran'</script>"


@pytest.fixture
def open_report():
    with browsers.launch_browser("chromium") as open_tab:
        yield lambda job, *overrides: open_tab(f"file://{pipeline.report(job, *overrides)}")


def list_concept_names(page):
    return page.locator("#rows a").all_inner_texts()


def save_annotations(page, directory):
    """Save the page's annotations under the name that it suggests, and return their id, concept and verdict."""
    with page.expect_download() as download:
        page.click("#action")
    download.value.save_as(path := directory / download.value.suggested_filename)
    return [row[:3] for row in csv.reader(path.read_text("utf-8-sig").splitlines())][1:]


def annotate_first_card(page, concept):
    """Annotate the concept's best video as wrong, and return its id."""
    page.click(f"#rows a:text-is('{concept}')")
    expect(page.locator("#view h2")).to_contain_text(concept)
    card = page.locator(".card", has=page.get_by_title("Annotate as wrong")).first
    video_id = card.get_attribute("data-id")
    card.get_by_title("Annotate as wrong").click()
    expect(card).to_have_class("card wrong")
    return video_id


def test_keyboard_thumbnails_url_and_narrow_viewport(video_job, open_tab):
    page = open_tab(f"file://{pipeline.report(video_job)}")
    page.get_by_role("button", name="Concept").click()
    assert list_concept_names(page) == ["blue", "green", "red"]
    page.locator("#rows a").first.focus()
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(page.locator("#view h2")).to_contain_text("green")
    page.locator("#kept .card button").first.press("n")
    page.reload()
    expect(page.locator("#annotated .card.wrong")).to_contain_text("green wall")
    assert page.url.endswith("#concept=green") and page.inner_text("#action") == "Save 1 new annotation"
    picture = page.wait_for_function(
        "() => (i => i.naturalWidth / i.naturalHeight)(document.querySelector('.card img'))"
    )
    assert picture.json_value() == pytest.approx(3 * 64 / 48, rel=0.05)
    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    page.fill("#filter", "GRE")
    assert list_concept_names(page) == ["green"]


def test_saved_annotations_merge_and_never_reverse_a_later_correction(table_job, open_report, start_app):
    original = "id,concept,verdict,start,end,note\ni1,dog,right,2.5,9,barks\n"
    (path := table_job.with_name("mine.csv")).write_text(original)
    table_job.write_text(f"{table_job.read_text()}reviewed: mine.csv\n")
    pipeline.run(table_job)
    page = open_report(table_job)
    app = start_app(table_job)
    cat = annotate_first_card(page, "cat")
    horse = annotate_first_card(page, "horse")
    app.annotate_pair(cat, "cat", "right")
    app.annotate_pair("i3", "zebra", "right")
    assert save_annotations(page, table_job.parent) == [[cat, "cat", "wrong"], [horse, "horse", "wrong"]]

    pipeline.run(table_job)
    assert path.read_text() == f"{original}{cat},cat,right,,,\ni3,zebra,right,,,\n{horse},horse,wrong,,,\n"
    expect(open_report(table_job).locator("#action")).to_be_disabled()


def test_saved_annotations_trigger_retraining_and_text_is_escaped(tmp_path, open_report):
    table = projects.generate_items(120).with_columns(pl.col("title") + SCRIPT, id=pl.format("={}()", "id"))
    job = projects.create_table_project(tmp_path, projects.generate_items(4))
    table.write_parquet(tmp_path / "items.parquet")
    (tmp_path / "concepts.txt").write_text("=cat\ndog\nyak\n")
    pipeline.run(job, "truth=")
    page = open_report(job, "truth=")
    page.click("#rows a:text-is('=cat')")
    expect(page.locator("#kept")).to_contain_text(SCRIPT)
    assert page.title() == "webly" and "no classifier" in page.inner_text("#rows tr:has-text('yak')")
    page.locator("#kept").get_by_title("Annotate as wrong").first.click()
    [(name, concept, verdict)] = save_annotations(page, tmp_path)
    assert (name[:3], concept, verdict) == ("'=i", "'=cat", "wrong")

    overrides = ["truth="]
    assert get_computed_counts(pipeline.run(job, *overrides)) == {"train": 1, "evaluate": 1}
    assert export_table(job, "selection", *overrides).filter(id=name[1:], concept="=cat")["weight"].to_list() == [0]
    page = open_report(job, *overrides)
    page.click("#rows a:text-is('=cat')")
    expect(page.locator("#view")).to_contain_text("Previous model")
    expect(page.locator("#action")).to_be_disabled()

    pipeline.export(job, "labels", tmp_path / "labels.csv", "truth=")
    assert not [line for line in (tmp_path / "labels.csv").read_text().splitlines() if line[0] == "=" or ",=" in line]
    pipeline.run(job, "truth=", labels_override := f"labels={tmp_path / 'labels.csv'}", until="labels")
    assert export_table(job, "labels", "truth=", labels_override).equals(export_table(job, "labels", "truth="))


def test_the_first_page_counts_the_concepts_that_regressed(table_job, open_report):
    pipeline.report(table_job)
    rows = [f"i{number},cat,wrong" for number in range(0, 360, 4) if number % 5]
    (path := table_job.with_name("mistakes.csv")).write_text("\n".join(["id,concept,verdict", *rows]))
    pipeline.run(table_job, f"reviewed={path}")
    changes = open_report(table_job, f"reviewed={path}").locator("#changes")
    expect(changes.locator("h3")).to_contain_text("fell")
    expect(changes.locator("tr:has-text('cat') .warning").last).to_be_visible()
