"""The precision check, the flags, the captions and the table of changes, with real clicks and keys."""

import re

import polars as pl
from playwright.sync_api import expect

import pipeline
from pipeline.apps.commands.reading import open_run_results
from pipeline.apps.review.page import render_page
from pipeline.apps.review.report import build_report_data
from pipeline.apps.review.service import ReviewService
from pipeline.config.loading import load_job
from tests.apps.review.test_precision import finished_directory, job  # noqa: F401

expect.set_options(timeout=60_000)


def answer_check(page, key):
    """Press `key` once its button accepts it, and wait for the next screen."""
    video_id = page.get_attribute("#question-title", "title")
    expect(page.locator("#answers [aria-disabled]")).to_have_count(0)
    page.keyboard.press(key)
    expect(page.locator(f"#question-title[title='{video_id}']")).to_have_count(0)


def check_captions(page):
    page.click("#rows a:text-is('zebra')")
    expect(page.locator("#view h2").first).to_contain_text("zebra")
    expect(page.locator("#view")).to_contain_text("Its titles are a problem")
    for section, lowest, highest in (("missed", 25, 100), ("kept", 50, 100), ("doubtful", 0, 50)):
        text = " ".join(page.locator(f"#{section} .card").all_inner_texts())
        assert all(lowest <= int(score) <= highest for score in re.findall(r"score (\d+)%", text))


def check_long_table(job_file, open_tab):
    """Open a report in which 25 concepts changed, and the last one fell."""
    with open_run_results(load_job(job_file, [])) as run:
        data = build_report_data(ReviewService(run)) | {"job": {"name": "job.yaml", "directoryKey": "key"}}
    overview = data["overview"]
    template = overview["concepts"][0] | {"previous": {"quality": 0.54}}
    qualities = [0.6] * 24 + [0.44]
    overview["concepts"] = [template | {"name": f"c{index}", "quality": value} for index, value in enumerate(qualities)]
    overview["name"] = "changes"
    (path := job_file.with_name("changes.html")).write_text(render_page(data))
    page = open_tab(path.as_uri())
    expect(page.locator("#changes h3")).to_have_text("Since the previous model, 25 concepts changed, and 1 fell")
    expect(page.locator("#changes tr").nth(1)).to_contain_text("0.54 → 0.44")
    page.get_by_role("button", name="Show the other 5").click()
    expect(page.locator("#changes tr")).to_have_count(26)
    expect(page.locator("#changes")).not_to_contain_text("–")


def test_a_failed_check_with_skips_outlasts_a_reload_a_restart_and_retraining(job, start_app, open_tab):  # noqa: F811
    queue = pl.DataFrame(pipeline.export(job, "queue", top=150)).filter(concept="cat", why="random check")
    zebras = pl.DataFrame({"id": [f"i{number}" for number in range(3, 400, 20)], "concept": "zebra"})
    queue.select("id", "concept").vstack(zebras).with_columns(verdict=pl.lit("wrong")).write_csv(
        job.with_name("reviewed.csv")
    )
    app = start_app(job)
    page = open_tab(app.url)
    expect(page.locator("#view")).to_contain_text("of the unflagged concepts may be weak")
    expect(page.locator("#changes")).to_have_count(0)
    check_captions(page)

    page.click("#rows a:text-is('cat')")
    expect(page.locator("#view")).to_contain_text("(0 of 25 random checks right)")
    page.locator("#best .card button.right").first.click()
    expect(page.locator("#action")).to_have_text("Retrain with 46 new annotations")
    page.get_by_role("link", name="Check its precision").click()
    for key in "ssn":
        answer_check(page, key)
    expect(page.locator("#action")).to_have_text("Retrain with 47 new annotations")
    page.reload()
    for key in "yn":
        answer_check(page, key)
    evidence = "1 of 28 random checks right, 2 skipped, 1 of 1 other annotation right"
    expect(page.locator("#check-result")).to_contain_text(evidence)
    expect(page.locator("#check-result h2")).to_have_text(
        re.compile(r"The precision of cat is \d+% to \d+%low precision")
    )

    page.get_by_role("link", name="Back to cat").click()
    expect(page.locator("#skipped .card")).to_have_count(2)

    app.kill_server()
    pipeline.run(job)
    page.goto(start_app(job).url)
    expect(page.locator("#changes")).to_contain_text("Since the previous model")
    page.click("#action")
    expect(page.locator("#changes")).to_contain_text("The last retraining changed nothing")
    expect(page.locator("#changes tr")).to_have_count(0)
    expect(page.locator("#flagged-concepts li").first).to_contain_text(re.compile(f"catlow precision.*{evidence}"))
    check_long_table(job, open_tab)
