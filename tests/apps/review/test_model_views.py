"""Explanations, thresholds, confusions and the model history in the app."""

import contextlib
import re
import shutil

import numpy as np
import polars as pl
import pytest
from playwright.sync_api import expect

import pipeline
from pipeline.apps.commands.reading import open_run_results
from pipeline.apps.review.concept_thresholds import ThresholdHandlers
from pipeline.apps.review.explanations import ExplanationHandlers
from pipeline.apps.review.session import ReviewSession
from pipeline.config.loading import load_job
from pipeline.errors import InputError
from pipeline.models.thresholds import compute_threshold_logits, read_threshold_records
from pipeline.storage.lease import Lease
from tests.apps.test_thresholds import export_thresholds, generate_noisy_items, read_published_thresholds
from tests.stages.test_promotion import get_current_key
from tests.support import projects
from tests.support.projects import ANIMALS, export_table

expect.set_options(timeout=60_000)
ITEMS = generate_noisy_items(500)


@pytest.fixture(scope="module")
def finished_directory(tmp_path_factory):
    job = projects.create_table_project(tmp_path_factory.mktemp("model views"), ITEMS, "reviewed: reviewed.csv\n")
    job.write_text(job.read_text().replace("shard_size: 50", "shard_size: 500"))
    job.with_name("reviewed.csv").write_text("id,concept,verdict\n")
    pipeline.run(job)
    return job.parent


@pytest.fixture
def job(finished_directory, tmp_path):
    return shutil.copytree(finished_directory, tmp_path / "copy") / "job.yaml"


@pytest.fixture
def session(job):
    with contextlib.ExitStack() as lifetime:
        yield ReviewSession(
            "test", [str(job)], lambda: lifetime.enter_context(open_run_results(load_job(job, []))), lambda: None
        )


def check_explanation(page, card):
    """Assert that the open explanation has the card's score, and that its bars sum to that."""
    expect(page.locator("#explanation h2")).to_contain_text(re.search(r"score (\d+%)", card.inner_text())[1])
    *terms, total = (
        float(text.replace("−", "-").rstrip("%")) for text in page.locator(".contributions .value").all_inner_texts()
    )
    assert sum(terms) == pytest.approx(total)
    expect(page.locator("#explanation")).to_contain_text("pseudo label")
    expect(page.locator(".neighbors li")).to_have_count(6)


def test_an_explanation_shows_the_best_moment_and_the_neighbors_frames(video_job, start_app, open_tab):
    page = open_tab(f"{start_app(video_job).url}#concept=red")
    card = page.locator("#best .card").first
    card.get_by_role("button", name="Why this score").press("Enter")
    check_explanation(page, card)
    expect(page.locator("#explanation")).to_contain_text("Best moment: 0:00")
    page.wait_for_function(
        "() => [...document.querySelectorAll('#explanation img')].filter((image) => image.naturalWidth).length === 7"
    )
    page.locator(".neighbors a").first.click()
    expect(page.locator("dialog")).to_have_count(0)

    card.get_by_role("button", name="Wrong").click()
    expect(card).to_contain_text("score 0%")
    card.get_by_role("button", name="Why this score").click()
    check_explanation(page, card)
    page.keyboard.press("Escape")
    page.get_by_role("link", name="Answer questions").click()
    title = page.inner_text("#question-title")
    expect(page.get_by_role("button", name="Explain the last score")).to_be_disabled()
    page.keyboard.press("y")
    page.keyboard.press("w")
    expect(page.locator("#explanation")).to_contain_text(f"100% for red{title}It is annotated as right")


def test_thresholds_confusions_a_held_back_model_and_promotion(job, start_app, open_tab):
    first_key = get_current_key(job)
    page = open_tab(start_app(job).url)
    page.locator(".confusions").get_by_role("link", name="zebra").first.click()
    expect(page.locator("#view h2")).to_contain_text("zebra")
    page.locator(".confusions").get_by_role("link", name="cat").click()
    expect(page.locator("#view h2")).to_contain_text("cat")
    card = page.locator("#best .card").nth(3)
    card.get_by_role("button", name="Why this score").dblclick()
    check_explanation(page, card)
    page.keyboard.press("Escape")

    state = page.locator("#threshold-state")
    readout = page.locator("#threshold-point")
    page.get_by_role("button", name="Choose a threshold").click()
    page.keyboard.press("Home")
    page.keyboard.press("ArrowRight")
    expect(readout).to_contain_text("recall 8%")  # 2 of the 25 test videos of a cat
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(state).to_contain_text("is saved")
    strict_thresholds = read_published_thresholds(job)
    page.locator("#threshold .chart").scroll_into_view_if_needed()
    marker = page.locator("#threshold circle").nth(19).bounding_box()
    page.mouse.click(marker["x"] + marker["width"] / 2, marker["y"] + marker["height"] / 2)
    expect(readout).to_contain_text("recall 80%")
    expect(page.locator("#threshold")).to_contain_text("After you save: A retrained model gets its own threshold")
    page.get_by_role("button", name="Save threshold").dblclick()
    expect(state).to_contain_text(re.search(r"Threshold ([\d.]+)", readout.inner_text())[1])
    thresholds = read_published_thresholds(job)
    true_scores = export_table(job, "scores", all=True).filter(concept="cat").join(ITEMS[::20].select("id"), on="id")
    assert (true_scores["score"] >= thresholds["cat"]).sum() == 20
    page.get_by_role("button", name="Remove threshold").dblclick()
    expect(state).to_contain_text("default threshold of 0.5")
    assert not read_published_thresholds(job)
    page.keyboard.press("u")
    expect(state).to_contain_text("is saved")
    assert read_published_thresholds(job) == thresholds != strict_thresholds

    ITEMS.with_columns(pl.col("title").shift(1).fill_null("Hi")).write_parquet(job.with_name("items.parquet"))
    page.locator("#action").click()
    expect(page.locator("#notice")).to_contain_text("the new model was held back", timeout=300_000)
    page.locator("#notice").get_by_role("link").click()
    expect(page.locator("#model-notice")).to_contain_text(re.compile(f"was held back: .*truth.*still show {first_key}"))
    page.get_by_role("link", name="Compare or promote it").click()
    newest = page.locator("#history > li").first
    expect(newest).to_contain_text(re.compile("500 videos.*It was held back.*mAP against the ground truth", re.DOTALL))
    with Lease(str(job.with_name("out"))).hold_lease():
        newest.get_by_role("button", name="Promote").click()
        expect(page.locator("#error")).to_contain_text("was not promoted. Another run is using")
    newest.get_by_role("button", name="Promote").dblclick()
    expect(newest).to_have_attribute("aria-current", "true")
    expect(page.locator("#model-notice")).to_be_hidden()
    new_map = pipeline.history(job)[-1]["metrics"]["map"]
    page.locator("h1 a").click()
    expect(page.locator("#totals")).to_contain_text(f"{new_map:.3f}")
    page.get_by_role("link", name="History").click()
    page.get_by_role("button", name=f"Return to {first_key}").press("Enter")
    expect(page.locator("#history > li").last).to_have_attribute("aria-current", "true")
    assert get_current_key(job) == first_key and read_published_thresholds(job) == thresholds


def test_every_card_has_its_explanations_score_after_random_annotations(session):
    generator = np.random.default_rng(0)
    explanations = ExplanationHandlers(session)
    for card in generator.choice(session.get_concept_page("cat")["sections"]["kept"], 6, replace=False):
        verdict = int(generator.choice([-1, 1]))
        session.service.store.set_verdict(card["id"], session.service.get_video(card["id"])["place"], 0, verdict)
    cards = {card["id"]: card for cards in session.get_concept_page("cat")["sections"].values() for card in cards}
    for card in cards.values():
        explanation = explanations.get_explanation(card["id"], "cat")
        assert explanation["score"] == pytest.approx(card["score"], abs=0.00501)
        assert sum(value for _, value, _ in explanation["terms"]) == pytest.approx(explanation["score"])


def test_random_threshold_changes_outlast_a_run_and_are_undone_in_reverse(job, session):
    export_thresholds(job, 0.7, save=True)
    handlers = ThresholdHandlers(session)
    model = session.service.run.model.key
    generator = np.random.default_rng(0)

    def read_state():
        records = read_threshold_records(str(job.parent / "out/model"))
        return records, job.with_name("out").joinpath("models/precision-targets.json").read_text()

    changes = []
    for concept in generator.choice(ANIMALS, 12).tolist():
        before = read_state()
        if generator.random() < 0.4:
            change = handlers.remove_threshold(model, concept)
        else:
            change = handlers.save_threshold(model, concept, generator.random())
        assert session.service.thresholds == read_published_thresholds(job)
        changes.append((change["changeId"], before[0]))
    assert session.service.precision.threshold_logits == pytest.approx(
        compute_threshold_logits(read_published_thresholds(job), ANIMALS)
    )
    final_state = read_state()
    pipeline.run(job)
    assert read_state() == final_state
    for change_id, records in reversed(changes):
        handlers.undo_change(change_id)
        assert read_state()[0] == records
    assert '"concepts": {}' in read_state()[1]

    change = handlers.save_threshold(model, "cat", 0.1)
    export_thresholds(job, 0.6, save=True)
    with pytest.raises(InputError, match="has been changed since"):
        handlers.undo_change(change["changeId"])
    with pytest.raises(InputError, match="has been replaced"):
        handlers.remove_threshold("0" * 16, "cat")
