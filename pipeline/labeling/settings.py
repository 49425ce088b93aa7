"""The `matcher` section of a job file."""

from typing import Literal

from pydantic import Field

from pipeline.settings import Settings

# A matcher's module defines `build_matcher(concepts, settings, fitted)`, which returns a function from texts to
# matches. All but the first also define `fit(concepts, settings, texts)`, which returns `fitted`.
MATCHERS = {
    "exact": "pipeline.labeling.exact",
    "embedding": "pipeline.labeling.embedding",
    "topic": "pipeline.labeling.topics",
}
DEFAULT_MODEL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"


class MatcherSettings(Settings):
    method: Literal["exact", "embedding", "topic"] = Field("exact", description="The matcher.")
    model: str = Field(DEFAULT_MODEL, description="For `embedding`: a transformers model on the Hub or in a directory.")
    threshold: float | None = Field(
        None,
        gt=0,
        le=1,
        description="The minimum probability for `embedding` (0.1), or fraction of words for `topic` (0.3).",
    )
    # WELL-MM's weights of the other bags of words, against 1 for the metadata. Each counts where it has a column.
    transcript: float = Field(0.5, ge=0, description="The transcript's weight; title, tags and description have 1.")
    ocr: float = Field(0.05, ge=0, description="The weight of the `ocr` column.")
    image_labels: float = Field(0.5, ge=0, description="The weight of the `image_labels` column.")
    imagenet: bool = Field(False, description="Fill `image_labels` with the ImageNet classes that VGG-16 predicts.")
