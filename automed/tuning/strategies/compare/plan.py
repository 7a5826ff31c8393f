"""The plan of a comparison, and how it divides the time among trials and the final fit."""

import math
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Self

from automed.execution.resources import WorkerAllocation
from automed.models.network import get_patch_settings
from automed.space.space import Candidate
from automed.training.config import TrainingConfig
from automed.training.throughput import Throughput
from automed.tuning.constraints import ModelConstraints
from automed.tuning.cost_model import CostModel
from automed.tuning.planner_config import PlannerConfig
from automed.tuning.planning import PlanningContext


@dataclass(frozen=True)
class ComparePlan:
    """Gives every candidate the same epochs at the same resolution. Deadlines are clock times."""

    context: PlanningContext
    constraints: ModelConstraints
    cost_model: CostModel
    reference_candidates: list[Candidate]  # the time is divided by their estimated cost
    val_image_count: int  # that trials are ranked on
    trial_count: int  # more trials follow if there is time
    deadline: float  # of the whole command
    startup_seconds: float  # before the first trial trains
    has_final_fit: bool
    excluded_groups: dict[str, str] = field(default_factory=dict)  # speed group to reason
    epochs: float = 0  # for candidates that specify none
    final_fit_seconds: float = 0

    # If trials share a backbone, `backbone_plan` trains it and this plan fits the heads.
    backbone_plan: "ComparePlan | None" = None
    max_patches: int | None = None  # that there is time to predict with
    feature_image_count: int = 0  # forward passes after the backbone's training, over all fits

    @property
    def config(self) -> PlannerConfig:
        return self.context.config

    @property
    def workers(self) -> WorkerAllocation:
        return self.cost_model.workers

    @property
    def fit_count(self) -> int:
        return self.context.options.fit_count

    @property
    def train_image_count(self) -> int:
        return self.context.data.splits["train"]

    @property
    def validation_count(self) -> int:
        """The number of validations in one fit."""
        return self.config.validations_per_trial if self.fit_count == 1 else 1

    @property
    def fixed_epochs(self) -> float | None:
        """The epochs that the space or the user specifies."""
        return self.reference_candidates[0].training_config.epochs

    @property
    def max_epochs(self) -> float:
        """The limit for a trial, and again for the final fit."""
        is_pretrained = self.reference_candidates[0].model.pretrained
        return (
            self.config.max_pretrained_epochs if is_pretrained else self.config.max_scratch_epochs
        )

    @property
    def scoring_seconds(self) -> float:
        """The time to score the slowest reference candidate."""
        return max(map(self.estimate_scoring_seconds, self.reference_candidates))

    @property
    def feature_seconds(self) -> float:
        """The time to extract the features of the shared backbones."""
        throughput = self.estimate_throughput(self.reference_candidates[0])
        return self.feature_image_count * throughput.predict_seconds

    @property
    def training_deadline(self) -> float:
        """When all training must end, if a reference candidate is selected."""
        scoring_deadline = self.deadline - self.config.compare_shutdown_seconds
        return scoring_deadline - self.scoring_seconds - self.feature_seconds

    def compute_training_deadline(self, candidate: Candidate) -> float:
        """Return when all training must end, if `candidate` is selected."""
        own_seconds = self.estimate_scoring_seconds(candidate)
        return self.training_deadline + self.scoring_seconds - own_seconds

    def find_violation(self, candidate: Candidate) -> str | None:
        """Return why the plan or the user's limits exclude the candidate, or None."""
        if self.max_patches and get_patch_settings(candidate.model)[1] > self.max_patches:
            return "would take too long to score"
        reason = self.excluded_groups.get(candidate.model.speed_group)
        return reason or self.constraints.find_violation(candidate)

    def resolve_training_config(
        self, candidate: Candidate, image_count: int | None = None
    ) -> TrainingConfig:
        """Fill in the planned values. The step count does not depend on `image_count`."""
        measured, _, throughput = self.cost_model.find_nearest_sample(candidate.model)
        is_measured = (
            measured.model.speed_group == candidate.model.speed_group
            and measured.training_config.resolution == candidate.training_config.resolution
        )
        scaled = candidate.training_config.scale_to_world_size(self.workers.world_size)
        return scaled.with_model_defaults(candidate.model).with_defaults(
            resolution=self.constraints.resolution,
            epochs=self.epochs * self.train_image_count / (image_count or self.train_image_count),
            precision=throughput.precision if is_measured else None,  # None: the trial autotunes
        )

    def estimate_throughput(self, candidate: Candidate) -> Throughput:
        """A model with patches predicts from all of them, but trains on one per image."""
        cost = self.cost_model.compute_cost(self.constraints.compute_complexity(candidate))
        throughput = self.cost_model.estimate_throughput(cost, candidate.model)
        _, patch_count = get_patch_settings(candidate.model)
        return replace(throughput, train_seconds=throughput.train_seconds / patch_count)

    def estimate_scoring_seconds(self, candidate: Candidate) -> float:
        """Return the time of all predictions that follow the selection of `candidate`."""
        splits = self.context.data.splits
        image_count = splits["val"] + splits["test"] + min(splits["val"], 1024)
        # A shared backbone is already measured on all cores.
        speedup = 1 if self.backbone_plan else self.cost_model.exclusive_speedup
        return image_count * self.estimate_throughput(candidate).predict_seconds / speedup

    def estimate_trial_seconds(self, candidate: Candidate) -> float:
        """Return the time of all fits of one trial, with their validations."""
        if self.backbone_plan:
            return self.fit_count * self.config.head_fit_seconds
        throughput = self.estimate_throughput(candidate)
        epochs = candidate.training_config.epochs or self.epochs
        training = epochs * self.train_image_count * throughput.train_seconds
        validation = self.validation_count * self.val_image_count * throughput.predict_seconds
        fit_seconds = self.config.fit_overhead_seconds + training + validation
        return throughput.setup_seconds + self.fit_count * fit_seconds

    def estimate_sufficient_epochs(self) -> float:
        """Return the epochs beyond which time is better spent on resolution and more trials."""
        image_count = min(max(4 * self.train_image_count, 2_000), 50_000)
        if not self.reference_candidates[0].model.pretrained:
            image_count *= 5
        return self.fixed_epochs or min(image_count / self.train_image_count, self.max_epochs)

    def estimate_affordable_epochs(self) -> float:
        """Return the epochs that each of `trial_count` trials can train before the deadline."""
        epoch_seconds, predict_seconds = self._estimate_mean_costs()
        slowest = max(self.estimate_throughput(c).train_seconds for c in self.reference_candidates)
        # With any number of workers, one of them must train the slowest model.
        round_count = max(
            math.ceil(self.trial_count / self.workers.concurrency),
            slowest * self.train_image_count / epoch_seconds,
        )
        search_seconds = self._get_remaining_seconds() - self.compute_final_fit_seconds()
        setup_seconds = fmean(sample.throughput.setup_seconds for sample in self.cost_model.samples)
        trial_seconds = search_seconds / round_count - setup_seconds
        fit_seconds = max(0, trial_seconds / self.fit_count - self.config.fit_overhead_seconds)
        validation = self.validation_count * self._count_val_images(fit_seconds) * predict_seconds
        return max(0, fit_seconds - validation) / epoch_seconds

    def has_informative_trials(self) -> bool:
        """Return whether each trial can train on enough images to be worth running."""
        image_count = self.estimate_affordable_epochs() * self.train_image_count
        return image_count >= self.config.min_images_per_trial

    def compute_final_fit_seconds(self) -> float:
        """Return the time to reserve for training the best trial further."""
        if math.isinf(self.training_deadline) or self.fixed_epochs or not self.has_final_fit:
            return 0
        epoch_seconds, _ = self._estimate_mean_costs()
        usable_seconds = self.max_epochs * epoch_seconds / self.cost_model.exclusive_speedup
        return min(
            self.config.max_final_fit_fraction * self._get_remaining_seconds(), usable_seconds
        )

    def limit_trial_count(self) -> Self:
        """Return a copy with as many whole rounds of trials as remain informative."""
        concurrency = self.workers.concurrency
        plan = replace(self, trial_count=min(self.trial_count, concurrency))
        while plan.trial_count < self.trial_count:
            larger = replace(
                self, trial_count=min(self.trial_count, plan.trial_count + concurrency)
            )
            if not larger.has_informative_trials():
                break
            plan = larger
        return plan

    def allocate_time(self, candidate_count: int | None) -> Self:
        """Return a copy with its epochs, final fit and validation sample decided.

        `candidate_count` is the size of the space, or None if it is too large to enumerate.
        """
        epochs = self._choose_epochs(candidate_count)
        training_seconds = (self.fixed_epochs or epochs) * self._estimate_mean_costs()[0]
        fit_seconds = training_seconds / (1 - self.config.max_validation_fraction)
        return replace(
            self,
            epochs=epochs,
            final_fit_seconds=self.compute_final_fit_seconds(),
            val_image_count=self._count_val_images(fit_seconds),
        )

    def _choose_epochs(self, candidate_count: int | None) -> float:
        epochs, sufficient = self.estimate_affordable_epochs(), self.estimate_sufficient_epochs()
        if math.isinf(epochs):
            return max(1, sufficient)
        if epochs > sufficient and not self.context.options.trials:
            # Spare time goes equally to longer trials and to more trials, while the space has more.
            exhaustive = epochs * self.trial_count / candidate_count if candidate_count else 0
            epochs = max(math.sqrt(epochs * sufficient), exhaustive)
        batch_size = self.reference_candidates[0].training_config.batch_size
        min_epochs = self.config.validations_per_trial * batch_size / self.train_image_count
        return min(max(epochs, min_epochs), self.max_epochs)

    def _count_val_images(self, fit_seconds: float) -> int:
        seconds_per_image = self.validation_count * self._estimate_mean_costs()[1]
        affordable = self.config.max_validation_fraction * fit_seconds / seconds_per_image
        return int(min(self.val_image_count, max(self.config.min_val_images, affordable)))

    def _get_remaining_seconds(self) -> float:
        return max(0, self.training_deadline - self.context.clock() - self.startup_seconds)

    def _estimate_mean_costs(self) -> tuple[float, float]:
        """Return the seconds of one epoch and of one prediction, over the reference candidates."""
        throughputs = [self.estimate_throughput(c) for c in self.reference_candidates]
        epoch_seconds = self.train_image_count * fmean(each.train_seconds for each in throughputs)
        return epoch_seconds, fmean(each.predict_seconds for each in throughputs)
