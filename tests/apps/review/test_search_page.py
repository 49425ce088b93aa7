"""The search page, on a job with a search index."""

import shutil

import polars as pl
import pytest
from playwright.sync_api import expect

import pipeline
from tests.support import browsers, projects
from tests.support.projects import wait_until

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def indexed_app(tmp_path_factory):
    """Yield the app of a job that has more videos than one scan of the index returns."""
    job = projects.create_table_project(
        tmp_path_factory.mktemp("indexed"), projects.generate_items(1500), "index: true"
    )
    job.write_text(job.read_text().replace("shard_size: 50", "shard_size: 500"))
    pipeline.run(job)
    app = browsers.App(job)
    app.job = job
    yield app
    app.kill_server()


def read_annotations(app):
    return pl.read_csv(app.job.with_name("reviewed.csv").read_bytes())["id", "concept", "verdict"].rows()


def list_card_ids(page, section):
    return page.locator(f"#{section} .card").evaluate_all("cards => cards.map(card => card.dataset.id)")


def search_for(page, text):
    page.fill("#query", text)
    page.keyboard.press("Enter")
    expect(page.locator("#view h2")).to_have_text(f"“{text}”")


def test_content_search_answers_from_the_index_alone(indexed_app):
    exact_searcher = pipeline.searcher(indexed_app.job, exact=True)
    expected_scores = {hit["id"]: hit["score"] for hit in exact_searcher.search("zebra and not cat", 48)}
    assert indexed_app("search", text="cat")["isIndexed"]
    features = indexed_app.job.with_name("out") / "features"
    hidden_features = shutil.move(features, features.with_name("hidden"))
    try:
        with pytest.raises((OSError, pipeline.WeblyError)):
            exact_searcher.search("zebra and not cat", 48)
        results = indexed_app("search", text="zebra and not cat", offset=24)
    finally:
        shutil.move(hidden_features, features)
    scores = {card["id"]: card["score"] for card in results["examples"]}
    assert len(scores) == 48 and results["hasMore"] and len(scores.keys() & expected_scores.keys()) >= 44
    assert list(scores.values()) == pytest.approx(list(expected_scores.values()), abs=0.01)
    last_page = indexed_app("search", text="zebra", offset=1490)
    assert len(last_page["examples"]) == 1500 and not last_page["hasMore"]


def test_paging_the_annotated_concept_and_the_query_in_the_url(indexed_app, open_tab):
    page = open_tab(f"{indexed_app.url}#concept=cat")
    expect(page.locator("#view h2").first).to_contain_text("cat")
    search_for(page, "Dog")
    select = page.get_by_label("Annotate these results for")
    expect(select).to_have_value("dog")
    expect(page.locator("#content h3")).to_contain_text("from the search index")

    # A wrong video leaves the ranking, so that every later one moves up by one rank.
    ranking = [card["id"] for card in indexed_app("search", text="dog", offset=48)["examples"]]
    wrong_id = next(video_id for video_id in ranking if int(video_id[1:]) % 5)
    page.locator(f"#content [data-id={wrong_id}]").get_by_role("button", name="Wrong for dog").click()
    wait_until(lambda: read_annotations(indexed_app) == [(wrong_id, "dog", "wrong")], 60)
    for card_count in (48, 72):
        page.locator("#content").get_by_role("button", name="Show more").press("Enter")
        expect(page.locator("#content .card")).to_have_count(card_count)
    assert list_card_ids(page, "content") == ranking
    page.keyboard.press("u")
    wait_until(lambda: read_annotations(indexed_app) == [], 60)

    page.locator("#named-concept").get_by_role("link", name="dog").click()
    expect(page.locator("#best")).to_be_visible()
    expect(page.locator("#query")).to_have_value("")
    page.go_back()
    expect(page.locator("#query")).to_have_value("Dog")

    search_for(page, "zebra toy")
    items = pl.read_parquet(indexed_app.job.with_name("items.parquet"))
    expected_ids = items.filter(pl.col("title").str.contains("zebra.*toy"))["id"].to_list()
    expect(select).to_have_value("")
    expect(page.locator("#view .annotation-controls")).to_have_count(0)
    expect(page.get_by_role("button", name="Make it a new concept")).to_be_visible()
    select.select_option("horse")
    expect(page.get_by_role("button", name="Right for horse").first).to_be_visible()
    page.reload()
    expect(page.locator("#query")).to_have_value("zebra toy")
    expect(select).to_have_value("horse")
    more_button = page.locator("#titles").get_by_role("button", name="Show more")
    more_button.evaluate("button => { button.click(); button.click(); }")  # the second precedes the response
    for card_count in range(48, len(expected_ids), 24):
        expect(page.locator("#titles .card")).to_have_count(card_count)
        more_button.click()
    expect(more_button).to_have_count(0)
    assert sorted(list_card_ids(page, "titles")) == sorted(expected_ids)

    for text in ("not rain", "cat AND rain", "/data/videos/i1008.mp4"):
        search_for(page, text)
        expect(page.get_by_role("button", name="Make it a new concept")).to_have_count(0)
        expect(select).to_have_value("")
    assert list_card_ids(page, "titles") == ["i1008"]
