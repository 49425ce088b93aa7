"""Generates a small corpus in the layout that yt-dlp writes."""

import json
import random
from pathlib import Path

from pipeline.apps.demo.scenes import SCENES, render_video

JOB_TEXT = """\
# A generated corpus: its videos, sounds and titles were all made by `webly demo`.
videos: videos
concepts: concepts.txt
truth: truth.csv
splits: splits.csv
output: out
features:  # fewer samples than usual, since nearly all the videos are three seconds long
  rgb: {every: 3}
  audio: {seconds: 3}
"""
LONG_VIDEO_ID = "long"  # 48 seconds
MOMENT_CONCEPT = "fireworks"  # shown for six of them
_LONG_VIDEO_SCENES = [*["rain"] * 5, MOMENT_CONCEPT, *["ocean waves"] * 2]
_VIDEO_COUNT = 42
_TITLES = ("{} in slow motion", "My first {} animation", "{} loop for sleeping", "Satisfying {}!", "{} - take two")
_UNRELATED_TITLES = ("Sunday upload", "Test render", "Thanks for 100 subscribers")
_MISLEADING_TEXTS = ("Not the {} video you asked for", "Made this after the {} one", "Way better than {}")


def generate_corpus(directory: Path) -> None:
    """Write the videos and tables. 15% of the titles name no concept, and 35% of the descriptions a wrong one."""
    rng = random.Random(0)
    concepts = list(SCENES)
    ground_truth = ["id,concept"]
    splits = ["id,split"]
    (directory / "videos").mkdir(parents=True, exist_ok=True)
    for index in range(_VIDEO_COUNT):
        video_id = f"clip{index:03d}"
        concept = concepts[index % len(concepts)]
        render_video(directory / "videos" / f"{video_id}.mp4", [concept], index, sound=rng.random() < 0.9)
        title = rng.choice(_TITLES).format(concept) if rng.random() < 0.85 else rng.choice(_UNRELATED_TITLES)
        misleading = rng.choice(_MISLEADING_TEXTS).format(rng.choice([name for name in concepts if name != concept]))
        description = misleading if rng.random() < 0.35 else "Thanks for watching."
        info = {"id": video_id, "title": title.capitalize(), "description": description, "uploader": f"channel {index}"}
        (directory / "videos" / f"{video_id}.info.json").write_text(json.dumps(info))
        ground_truth.append(f"{video_id},{concept}")
        splits.append(f"{video_id},{'test' if index // len(concepts) % 3 == 2 else 'train'}")
    render_video(directory / "videos" / f"{LONG_VIDEO_ID}.mp4", _LONG_VIDEO_SCENES, 0, seconds=6, sound=False)
    ground_truth += [f"{LONG_VIDEO_ID},{concept}" for concept in dict.fromkeys(_LONG_VIDEO_SCENES)]
    splits.append(f"{LONG_VIDEO_ID},test")
    for name, lines in {"concepts.txt": concepts, "truth.csv": ground_truth, "splits.csv": splits}.items():
        (directory / name).write_text("\n".join(lines) + "\n")
