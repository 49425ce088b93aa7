import re

import polars as pl
import pytest
import yaml
from playwright.sync_api import expect

import pipeline
from tests.support import projects
from tests.support.projects import ANIMALS, export_table, wait_until

expect.set_options(timeout=60_000)


def read_annotations(job):
    return pl.read_csv(job.with_name("reviewed.csv").read_bytes(), infer_schema=False).rows()


def answer_question(page, get_key):
    """Press the key that `get_key` returns for the displayed question, and return its video id and concept."""
    question = page.get_attribute("#question-title", "title"), page.inner_text("#question h2 a")
    expect(page.locator("#answers [aria-disabled]")).to_have_count(0)  # an immediate repetition is ignored
    page.keyboard.press(get_key(*question))
    page.wait_for_function(
        "([id, name]) => document.querySelector('#question-title')?.title !== id"
        " || document.querySelector('#question h2 a').textContent !== name",
        arg=list(question),
    )
    return question


def test_playback_annotation_undo_reload_and_server_restart(video_job, start_app, open_tab):
    (video_job.with_name("reviewed.csv")).write_text("id,concept,verdict\nv00,red,right\n")
    video_job.write_text(video_job.read_text() + "reviewed: reviewed.csv\n")
    for number in range(36, 48):
        projects.add_video(video_job.parent, number, title="Something")
    pipeline.run(video_job)
    app = start_app(video_job)
    page = open_tab(app.url)
    page.get_by_role("link", name="Start reviewing").press("Enter")
    page.wait_for_function("() => document.querySelector('video')?.currentTime > 0")
    first = answer_question(page, lambda *_: "y")
    second = answer_question(page, lambda *_: "n")
    wait_until(
        lambda: read_annotations(video_job) == [("v00", "red", "right"), (*first, "right"), (*second, "wrong")], 20
    )

    page.reload()
    expect(page.locator("#action")).to_have_text("Retrain with 2 new annotations")
    page.wait_for_selector("#question-title")
    page.keyboard.press("u")
    expect(page.locator("#question-title")).to_have_attribute("title", second[0])
    wait_until(lambda: len(read_annotations(video_job)) == 2, 20)

    app.kill_server()
    page.keyboard.press("y")
    expect(page.locator("#save-status")).to_contain_text("Not saved yet")
    page.goto(f"{start_app(video_job, '--port', app.port).url}#concept={second[1]}")
    expect(page.locator(f"#annotated [data-id='{second[0]}']")).to_have_class("card right")
    assert read_annotations(video_job)[1:] == [(*first, "right"), (*second, "right")]


@pytest.mark.parametrize("open_tab", ["chromium"], indirect=True)
def test_two_rounds_of_annotation_and_retraining_without_ground_truth(tmp_path, start_app, open_tab):
    items = projects.generate_items(300).with_columns(
        pl.when(pl.int_range(300) % 3 == 0).then("title").otherwise(pl.lit("Hi"))
    )
    job = projects.create_table_project(tmp_path, items)
    job.write_text(job.read_text().replace("truth: truth.csv\n", ""))
    pipeline.run(job)
    page = open_tab(start_app(job).url)
    questions = []
    for _ in range(2):
        page.get_by_role("link", name="Start reviewing").press("Enter")
        for _ in range(7):
            questions.append(
                answer_question(page, lambda video, concept: "y" if ANIMALS[int(video[1:]) % 4] == concept else "n")
            )
        page.get_by_role("button", name="Retrain with 7 new annotations").press("Enter")
        page.get_by_role("link", name="See what changed").click(timeout=300_000)
        expect(page.locator("#changes")).to_contain_text("Since the previous model")
        expect(page.locator("#action")).to_have_text("Retrain")
    assert len(set(questions)) == 14 and yaml.safe_load(job.read_text())["reviewed"] == "reviewed.csv"
    kept = {
        (video, concept): kept
        for video, concept, kept in export_table(job, "selection")["id", "concept", "kept"].rows()
    }
    assert [kept[pair] for pair in questions] == [
        ANIMALS[int(video[1:]) % 4] == concept for video, concept in questions
    ]
    page.get_by_role("link", name=questions[0][1], exact=True).first.click()
    expect(page.locator("#view")).to_contain_text(re.compile(r"precision was \d+% to \d+% .*\d of \d random check"))


def test_a_query_becomes_a_concept_and_a_synonym_is_previewed(table_job, start_app, open_tab):
    page = open_tab(start_app(table_job).url)
    page.fill("#query", "toy")
    page.keyboard.press("Enter")
    page.get_by_role("button", name="Make it a new concept").click()
    page.get_by_role("button", name="Save the change").click()
    expect(page.locator("#rows")).to_contain_text("not trained yet")
    page.get_by_role("link", name="cat", exact=True).click()
    page.get_by_text("Edit this concept").click()
    page.get_by_label("Phrases").fill("cat toy")
    page.get_by_role("button", name="Add as exclusions").click()
    items = pl.read_parquet(table_job.with_name("items.parquet")).filter(split="train")
    expect(page.locator("dialog")).to_contain_text(
        f"{items['title'].str.contains('cat toy').sum()} training videos would"
    )
    page.get_by_role("button", name="Save the change").click()
    expect(page.locator("dialog")).to_have_count(0)
    pipeline.run(table_job)
    labels = export_table(table_job, "labels").join(items, on="id")
    assert len(labels.filter(concept="toy")) and not labels.filter(concept="cat")["title"].str.contains("cat toy").any()
