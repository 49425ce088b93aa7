"""Annotating with real clicks and keys: cards, questions, undo, several tabs, and the report."""

import csv
import json
import re

from playwright.sync_api import expect

import pipeline
from tests.support.browsers import double_click
from tests.support.projects import wait_until

expect.set_options(timeout=60_000)

# Holds back the timer after which an answer may be repeated, so that two presses are close however slow the machine is.
HOLD_REPEAT_TIMER = """() => {
  const setTimer = window.setTimeout;
  let expireTimer;
  window.setTimeout = (callback, delay) => delay === 350 ? ((expireTimer = callback), 0) : setTimer(callback, delay);
  window.releaseRepeatTimer = () => { window.setTimeout = setTimer; expireTimer(); };
}"""
CAPTURE_DOWNLOAD = """() => {
  URL.createObjectURL = (blob) => { window.savedBlob = blob; return ""; };
  HTMLAnchorElement.prototype.click = function () { window.savedName = this.download; };
}"""
LIST_BUTTON_POSITIONS = """() => [...document.querySelectorAll('.card button.wrong')].map((button) => {
  const { x, y } = button.getBoundingClientRect();
  return [button.closest('.card').dataset.id, x, y + scrollY];
})"""


def read_rows(job):
    rows = csv.reader(job.with_name("reviewed.csv").read_text().splitlines()[1:])
    return sorted(tuple(row[:3]) for row in rows)


def wait_for_rows(job, *expected_rows):
    wait_until(lambda: read_rows(job) == sorted(expected_rows), 60)


def find_trainable_cards(page):
    """Return a locator of the best videos that can be annotated, and their ids."""
    cards = page.locator("#best .card", has=page.locator("button.wrong"))
    expect(cards.nth(2)).to_be_visible()
    return cards, cards.evaluate_all("cards => cards.map((card) => card.dataset.id)")


def open_concept(page, concept):
    page.click(f"#rows a:text-is('{concept}')")
    expect(page.locator("#view h2")).to_contain_text(concept)
    return find_trainable_cards(page)


def hold_key(page, key):
    for _ in range(4):
        page.keyboard.down(key)
    page.keyboard.up(key)


def get_question_id(page):
    return page.get_attribute("#question-title", "title")


def check_cards_and_undo(page, job):
    cards, cats = open_concept(page, "cat")
    expect(cards.first.locator(".annotation-controls button")).to_have_text(["Right for cat", "Wrong for cat"])
    positions = page.evaluate(LIST_BUTTON_POSITIONS)
    double_click(cards.first.locator("button.wrong"))
    expect(page.locator("#action")).to_have_text("Retrain with 1 new annotation")
    assert read_rows(job) == [(cats[0], "cat", "wrong")] and page.evaluate(LIST_BUTTON_POSITIONS) == positions
    page.keyboard.press("n")
    wait_for_rows(job)
    for index, key in ((1, "n"), (2, "Enter")):
        cards.nth(index).locator("button.wrong").focus()
        hold_key(page, key)
    cat_rows = [(video, "cat", "wrong") for video in cats[1:3]]
    wait_for_rows(job, *cat_rows)

    cards, dogs = open_concept(page, "dog")
    page.keyboard.press("u")
    expect(page.locator("#notice")).to_contain_text("Nothing to undo for dog")
    cards.first.locator("button.right").click()
    wait_for_rows(job, *cat_rows, (dogs[0], "dog", "right"))
    open_concept(page, "cat")
    page.reload()
    find_trainable_cards(page)
    page.keyboard.press("u")
    expect(page.locator("#notice")).to_contain_text("Undone: Wrong for cat: “My cat")
    assert read_rows(job) == sorted([cat_rows[0], (dogs[0], "dog", "right")])

    page.fill("#query", "dog")
    page.keyboard.press("Enter")
    expect(page.locator("#titles button.right").first).to_have_text("Right for dog")
    page.keyboard.press("u")
    wait_for_rows(job, cat_rows[0])
    page.click("h1 a")
    expect(page.locator("#totals")).to_be_visible()
    page.keyboard.press("u")
    wait_for_rows(job)


def check_conflicting_tabs(page, other_page, job, app):
    cards, (video, *_) = open_concept(page, "horse")
    open_concept(other_page, "horse")
    cards.first.locator("button.wrong").click()
    other_card = other_page.locator(f"#best [data-id='{video}']")
    expect(other_card).to_have_class("card wrong")
    other_card.locator("button.right").click()
    wait_for_rows(job, (video, "horse", "right"))
    page.keyboard.press("u")
    expect(page.locator("#error")).to_contain_text("now annotated as right for horse")
    expect(cards.first).to_have_class("card right")

    app.annotate_pair(video, "horse", "wrong")  # as from another browser, of which the tabs know nothing
    other_card.locator("button.right").click()
    expect(other_page.locator("#error")).to_contain_text("now annotated as wrong for horse")
    assert read_rows(job) == [(video, "horse", "wrong")]
    other_card.locator("button.wrong").click()
    wait_for_rows(job)
    other_page.close()


def check_questions(page, job):
    open_concept(page, "zebra")
    page.get_by_role("link", name="Answer questions").click()
    rows = []
    for verdict, answer_twice in (
        ("wrong", page.locator("#answers").get_by_role("button", name="No").dblclick),
        ("wrong", lambda: page.keyboard.type("nn")),
        ("right", lambda: hold_key(page, "y")),
    ):
        rows.append((get_question_id(page), "zebra", verdict))
        page.evaluate(HOLD_REPEAT_TIMER)
        answer_twice()
        expect(page.locator("#action")).to_contain_text(f"with {len(rows)} new")
        expect(page.locator("#question-title")).not_to_have_attribute("title", rows[-1][0])
        page.evaluate("releaseRepeatTimer()")
    assert read_rows(job) == sorted(rows)
    page.keyboard.press("u")
    expect(page.locator("#question-title")).to_have_attribute("title", rows[-1][0])
    assert read_rows(job) == sorted(rows[:-1])


def test_annotations_apply_to_the_intended_video_and_can_be_undone(table_job, start_app, open_tab):
    app = start_app(table_job)
    page = open_tab(app.url)
    check_cards_and_undo(page, table_job)
    check_conflicting_tabs(page, open_tab(app.url), table_job, app)
    check_questions(page, table_job)

    question_id = get_question_id(page)
    url = page.url
    page.click("#action")
    expect(page.locator("#notice")).to_contain_text("Retraining has finished", timeout=300_000)
    assert (page.url, get_question_id(page)) == (url, question_id)
    page.keyboard.press("y")
    wait_until(lambda: (question_id, "zebra", "right") in read_rows(table_job), 60)
    page.goto(f"{app.origin}/?token=old")
    expect(page.get_by_role("alert")).to_contain_text("Open the URL that `webly review` printed last.")


def save_report_annotations(page, job):
    if page.context.browser.browser_type.name == "firefox":  # its driver reports no downloads
        page.evaluate(CAPTURE_DOWNLOAD)
        page.click("#action")
        job.with_name(page.evaluate("savedName")).write_text(page.evaluate("savedBlob.text()"))
        return
    with page.expect_download() as download:
        page.click("#action")
    download.value.save_as(job.with_name(download.value.suggested_filename))


def test_a_round_trip_from_the_report_to_the_app_and_back(video_job, start_app, open_tab):
    report_url = f"file://{pipeline.report(video_job)}"
    report = open_tab(report_url)
    cards, (withdrawn, corrected, undone, *_) = open_concept(report, "red")
    for index in range(3):
        double_click(cards.nth(index).locator("button.wrong"))
    report.reload()
    find_trainable_cards(report)
    report.keyboard.press("u")
    expect(report.locator("#action")).to_have_text("Save 2 new annotations")
    save_report_annotations(report, video_job)

    app = start_app(video_job)
    assert read_rows(video_job) == sorted((video, "red", "wrong") for video in (withdrawn, corrected))
    missing_path = video_job.parent / "videos" / f"{undone}.mp4"
    missing_path.rename(moved_path := video_job.with_name("moved"))
    page = open_tab(app.url)
    outbox_key = f"webly unsent {app('status')['outboxKey']} {json.dumps([undone, 'blue'], ensure_ascii=False)}"
    page.evaluate("key => localStorage.setItem(key, 'wrong')", outbox_key)  # as release 0.2.0 stored it
    page.reload()
    open_concept(page, "red")
    expect(page.locator(f"[data-id='{undone}'] .strip-error").first).to_contain_text(re.compile("mp4 does not exist"))
    moved_path.rename(missing_path)
    page.click(f"#annotated [data-id='{withdrawn}'] button.wrong")
    page.click(f"#annotated [data-id='{corrected}'] button.right")
    expected_rows = [(corrected, "red", "right"), (undone, "blue", "wrong")]
    wait_for_rows(video_job, *expected_rows)

    assert f"file://{pipeline.report(video_job)}" == report_url  # it loads the job beside the saved file
    assert read_rows(video_job) == sorted(expected_rows)
    report.reload()
    expect(report.locator("#annotated .card")).to_have_class(["card right"])
    expect(report.locator("#action")).to_be_disabled()
    report.click("#annotated button.right")
    save_report_annotations(report, video_job)
    pipeline.status(video_job)
    assert read_rows(video_job) == expected_rows[1:]
