"""Statistical results that runs store. This module imports neither SciPy nor scikit-learn."""

from pydantic import BaseModel, computed_field

from automed.stats.metrics import Interval, Scores

NOT_SIGNIFICANT_VERDICT = "not distinguishable with this data"


class Calibration(BaseModel, frozen=True):
    """The transform `scale * logits + bias`, with one bias for each class."""

    scale: float
    bias: list[float]


class PostprocessingRecord(BaseModel, frozen=True):
    """The postprocessing that a network is exported with, and its validation metrics after it."""

    calibration: Calibration
    decision: list[float] | None  # the `decision_weights` of `predict_classes`
    val: Scores


class Effect(BaseModel, frozen=True):
    """The change in the validation objective when `setting` is `value` instead of `against`."""

    setting: str
    value: str
    against: str
    gain: float | None = None  # higher is better for every metric; None if it is confounded
    interval: Interval | None = None  # simultaneous 95% CI over all effects of the run
    repeats: int  # the `--repeats` that a follow-up search needs for a significant result
    needs_more_images: bool = False  # no number of repeats would give a significant result
    command: str | None = None  # runs the follow-up search

    @property
    def winner(self) -> str | None:
        """The significantly better one of `value` and `against`, if there is one."""
        low, high = self.interval or (0, 0)
        if low > 0:
            return self.value
        return self.against if high < 0 else None

    @computed_field  # type: ignore[prop-decorator]
    @property
    def verdict(self) -> str:
        """The result of the significance test, as reports show it."""
        if self.winner:
            return f"{self.winner} is better"
        return NOT_SIGNIFICANT_VERDICT if self.interval else "too few trials to tell"
