"""The player, on videos of 36 s whose color changes every 12 s."""

import re
import shutil

import av
import numpy as np
import polars as pl
import pytest
from playwright.sync_api import expect

import pipeline
from tests.apps.test_explain import NAMED_ENCODER
from tests.support import browsers, projects
from tests.support.projects import COLORS, wait_until

expect.set_options(timeout=60_000)

DURATION_SECONDS = 36
JOB = """\
videos: videos
concepts: concepts.txt
holdout: 0
features:
  rgb: {encoder: "named.py:load", frames: 1, every: 3, precision: float32}
  audio: false
  motion: false
  text: false
"""


def write_video(path, seed):
    """Write red, green and then blue."""
    generator = np.random.default_rng(seed)
    with av.open(str(path), "w") as file:
        stream = file.add_stream("libx264", 2, width=64, height=48, options={"preset": "ultrafast", "g": "2"})
        for color_index in range(3):
            pixels = generator.integers(0, 120, (4, 4, 3)).repeat(12, 0).repeat(16, 1) + 130 * np.eye(3)[color_index]
            for _ in range(2 * DURATION_SECONDS // 3):
                file.mux(stream.encode(av.VideoFrame.from_ndarray(pixels.astype(np.uint8), "rgb24")))
        file.mux(stream.encode())


@pytest.fixture(scope="module")
def player_app(tmp_path_factory):
    directory = tmp_path_factory.mktemp("player")
    (directory / "videos").mkdir()
    for number in range(12):
        write_video(directory / f"videos/clip{number:03d} {COLORS[number % 3]}.mp4", number)
    shutil.copy(projects.ROOT / "tests/support/encoders.py", directory)
    (directory / "named.py").write_text(NAMED_ENCODER)
    (directory / "concepts.txt").write_text("\n".join(COLORS))
    (job := directory / "job.yaml").write_text(JOB)
    pipeline.run(job)
    app = browsers.App(job)
    app.job = job
    yield app
    app.kill_server()


def wait_for_annotations(app, expected):
    def read_annotations():
        rows = pl.read_csv(app.job.with_name("reviewed.csv").read_bytes(), infer_schema=False).to_dicts()
        return [
            (row["concept"], row["verdict"], *(float(row[key]) for key in ("start", "end") if row.get(key)))
            for row in rows
        ]

    wait_until(lambda: read_annotations() == expected, 60)


def wait_for_peak(page, start, end):
    """Wait until the highest bar of the plot is between `start` and `end` seconds."""
    script = """([start, end]) => {
        const bars = [...document.querySelectorAll('.timeline rect')];
        const x = bars.sort((a, b) => a.y.baseVal.value - b.y.baseVal.value)[0]?.x.baseVal.value;
        return x >= start - 1 && x < end;
    }"""
    page.wait_for_function(script, arg=[start, end])


def wait_for_playhead(page, start, end):
    script = "([start, end]) => (t => t > start && t < end)(document.querySelector('.playhead').ariaValueNow)"
    page.wait_for_function(script, arg=[start, end])


def get_bar_point(page, seconds):
    box = page.locator(".timeline svg").bounding_box()
    return box["x"] + box["width"] * seconds / DURATION_SECONDS, box["y"] + box["height"] / 2


def drag_handle(page, name, seconds):
    handle = page.get_by_role("slider", name=name)
    offset = -5 if name == "Start" else 5  # a handle lies outside its interval
    for action, time in ((page.mouse.down, float(handle.get_attribute("aria-valuenow"))), (page.mouse.up, seconds)):
        x, y = get_bar_point(page, time)
        page.mouse.move(round(x + offset), y, steps=3)
        action()


def test_scores_time_and_annotations_in_the_player(player_app, open_tab):
    page = open_tab(f"{player_app.url}#find=green+paint")
    page.locator("#content .card .play").first.click()
    dialog = page.locator("dialog")
    subject = dialog.get_by_label("Score of")
    expect(subject.locator("option:checked")).to_have_text("“green paint”")
    wait_for_peak(page, 12, 24)
    expect(dialog.locator(".annotation-controls")).to_have_count(0)
    subject.select_option("blue")
    wait_for_peak(page, 24, 36)

    # The marker moves on after a click, from one clip into the next, and the picture is of that time.
    page.mouse.click(*get_bar_point(page, 26))
    wait_for_playhead(page, 27.3, 36)
    expect(dialog.get_by_role("timer")).to_have_text(re.compile(r"0:[23]\d\.\d / 0:36\.0"))
    page.keyboard.press("k")
    expect(dialog.get_by_role("button", name="Play")).to_be_visible()
    page.keyboard.press("Home")
    page.wait_for_function("""() => {
        const context = new OffscreenCanvas(1, 1).getContext('2d');
        context.drawImage(document.querySelector('video'), 0, 0, 1, 1);
        const [red, , blue] = context.getImageData(0, 0, 1, 1).data;
        return red > blue;
    }""")

    browsers.double_click(dialog.get_by_role("button", name="Wrong for blue"))
    wait_for_annotations(player_app, [("blue", "wrong")])
    page.keyboard.press("n")
    wait_for_annotations(player_app, [])

    drag_handle(page, "Start", 3)
    drag_handle(page, "End", 9)
    expect(dialog.get_by_label("only 0:03.0–0:09.0")).to_be_checked()
    for key in ("ArrowRight", "Shift+ArrowRight", "y"):
        page.keyboard.press(key)
    wait_for_annotations(player_app, [("blue", "right", 3, 10.1)])
    expect(dialog.locator(".annotated-intervals .right")).to_have_count(1)
    wait_for_peak(page, 3, 10)

    page.keyboard.press("End")
    page.keyboard.press("Shift+Tab")
    for key in ("PageUp", "PageUp", "n"):
        page.keyboard.press(key)
    wait_for_annotations(player_app, [("blue", "right", 3, 10.1), ("blue", "wrong", 23, 36)])
    expect(dialog.locator(".interval-list button")).to_have_text(["0:03.0–0:10.1 right", "0:23.0–0:36.0 wrong"])
    page.keyboard.press("u")
    expect(dialog.locator(".interval-list button")).to_have_count(1)
    dialog.get_by_role("button", name="0:03.0–0:10.1 right").click()
    dialog.get_by_role("button", name="Right for blue", pressed=True).click()
    wait_for_annotations(player_app, [])
    expect(dialog.locator(".annotated-intervals div")).to_have_count(0)
    page.keyboard.press("Escape")

    # The query's concept is plotted and annotated, and the card shows the verdict.
    page.fill("#query", "red")
    page.keyboard.press("Enter")
    card = page.locator("#titles [data-id='clip003 red']")
    card.locator(".play").click()
    expect(subject).to_have_value("red")
    page.keyboard.press("y")
    expect(card).to_have_class("card right")
    page.keyboard.press("u")
    wait_for_annotations(player_app, [])

    # In a question, N on a moved interval does not answer for the whole video.
    page.goto(f"{player_app.url}#concept=red&ask=")
    expect(dialog).to_have_count(0)
    page.locator("#question").get_by_role("slider", name="Start").press("Home")
    page.locator("#question").get_by_role("slider", name="End").press("Home")
    page.keyboard.press("n")
    wait_for_annotations(player_app, [("red", "wrong", 0, 0.1)])
    page.keyboard.press("u")
    wait_for_annotations(player_app, [])


def test_an_annotated_interval_changes_the_next_model(player_app, tmp_path):
    """The second model differs from the first only by the times of an annotation."""
    weights = []
    for start in (0, 24):
        annotation = {"id": "clip001 green", "concept": "red", "start": start, "end": start + 12}
        player_app("annotations", annotation | {"verdict": "right"})
        job = shutil.copytree(player_app.job.parent, tmp_path / str(start), ignore=shutil.ignore_patterns("leases"))
        player_app("annotations", annotation | {"verdict": None})
        pipeline.run(job / "job.yaml")
        weights.append(next((job / "out/model").glob("weights-*")).name)
    assert weights[0] != weights[1]
