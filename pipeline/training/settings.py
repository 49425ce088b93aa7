"""The `train` section of a job file."""

from typing import Literal

from pydantic import Field

from pipeline.settings import Settings

TEXT = "text"  # the modality that votes but never enters the saved model
CONCAT = "concat"  # the head on all the content modalities
ZERO_SHOT_VOTER = "zero-shot"  # the concept's name under the content encoders that read text

Method = Literal["auto", "mmco", "online-well", "well", "batch", "spl", "hnm", "baby"]
Voting = Literal["max", "average", "product"]
Component = Literal[
    "selection", "modalities", "confidence", "uploaders", "tuning", "refinement", "moments", "zero-shot", "competition"
]


class Hyperparameters(Settings):
    """The hyperparameters of co-training. docs/training.md has the equations that use them."""

    rounds: int = Field(2, ge=1, le=10, description="Rounds of voting, label estimation and head fitting.")
    head_weight: float = Field(1.0, gt=0, description="The heads' weight in a vote; zero-shot has 1.")
    zero_shot_threshold: float = Field(3.2, description="Standard deviations above the generic prompts for even odds.")
    zero_shot_logit_scale: float = Field(2.5, gt=0, description="Zero-shot log-odds per standard deviation.")
    zero_shot_weight: float = Field(0.2, ge=0, description="Zero-shot's weight in calibration; a title has 1.")
    competition_logit_scale: float = Field(1.7, gt=0, description="Competition log-odds per standard deviation.")
    background_score: float = Field(0.5, description="The standardized score of 'no concept' in the competition.")
    overlap_threshold: float = Field(0.75, gt=0, description="Concepts with a larger overlap do not compete.")
    annotation_weight: float = Field(2.0, ge=1, description="An annotation's weight; a certain match has 1.")


class TrainSettings(Settings):
    method: Method = Field("auto", description="The learning method.")
    recipe: Literal["default", "paper"] = Field("default", description="`paper` runs the methods as published.")
    voters: list[str] | None = Field(None, description="The heads that vote, such as `[concat, text]`; all by default.")
    workers: int | None = Field(None, ge=1, description="Ray Train workers. By default, one per 250,000 videos.")
    share: float = Field(1.0, gt=0, le=1, description="The fraction of the training videos to use.")
    checkpoint_seconds: float = Field(60, ge=0, description="The minimum interval between checkpoints.")

    # Only co-training reads these.
    hyperparameters: Hyperparameters = Field(Hyperparameters(), description="Co-training's hyperparameters.")
    without: list[Component] = Field([], description="Components of co-training to disable, for an ablation.")

    # Every method that takes Adam steps reads these.
    epochs: int | None = Field(None, ge=1, description="Epochs of Adam steps; 35 by default.")
    batch_size: int | None = Field(None, ge=1, description="Over all workers. By default, based on the corpus size.")
    voting: Voting = Field("max", description="How the heads' confidences are combined.")
    learning_rate: float = Field(1e-3, gt=0, description="The learning rate of AdamW.")
    weight_decay: float = Field(0.0, ge=0, description="The decoupled weight decay of AdamW.")
    keep_start: float = Field(0.3, gt=0, le=1, description="The fraction of positives used in the first stage.")
    queue: int = Field(256, ge=1, description="The length of each concept's loss queue.")

    # Only the published recipes read these.
    keep_end: float = Field(0.6, gt=0, le=1, description="The fraction of positives used in the last stage.")
    hidden: int = Field(4096, ge=0, description="Hidden units of the audio head; 0 makes it linear.")
    weights: Literal["linear", "binary"] = Field("linear", description="The form of the self-paced weights.")
    dropout: float = Field(0.0, ge=0, lt=1, description="The fraction of positives omitted from each step.")
    negative_dropout: float = Field(0.0, ge=0, lt=1, description="The fraction of negatives omitted from each step.")

    @property
    def uses_cotraining(self) -> bool:
        return self.method == "auto" or (self.method in ("mmco", "online-well") and self.recipe == "default")

    @property
    def uses_names(self) -> bool:
        """Whether the concepts' names count, where an encoder reads them."""
        return self.uses_cotraining and "zero-shot" not in self.without

    def dump_for_key(self, legacy: bool = False) -> dict[str, object]:
        """Return the settings that affect the model. With `legacy`, only those that release 0.2.0 hashed."""
        added = {"recipe", "hyperparameters"} if legacy else set()
        return self.model_dump(exclude={"workers", "checkpoint_seconds"} | added)
