"""A simulated clock, profiler and executor, for planning and scheduling without training."""

import heapq
import math
from contextlib import contextmanager

import numpy as np

from automed.core.config import SearchConfig
from automed.data.summary import DataSummary
from automed.execution.resources import ClusterResources
from automed.models.backbones import WeightsError
from automed.models.complexity import compute_model_complexity, count_parameters
from automed.models.effpcnet import EffPCNetConfig
from automed.run_store.local_run import RunDirectory
from automed.run_store.schema import ValidationRecord
from automed.space.file import read_space
from automed.space.space import Space
from automed.stats.metrics import Scores
from automed.training.image_dataset import ImageDataset
from automed.training.throughput import Throughput
from automed.tuning.controller import SearchController
from automed.tuning.planning import PlanningContext
from automed.tuning.strategies.base import SearchSession
from automed.tuning.strategies.compare.strategy import CompareStrategy
from automed.tuning.training_splits import SplitProvider, TrainingSplit
from automed.tuning.worker import TrialResult


class SimulatedProfiler:
    """A core trains EfficientNetV2-S at 70 images/s at 64 px, and other models by their MACs."""

    def __init__(self):
        self.downloaded_backbones = set()
        self.fixed_throughput = None
        # Eff-PCNet's layouts differ by a few percent, and counting each would dominate the tests.
        self.merges_layouts = False

    def count_parameters(self, model, class_count, resolution):
        return count_parameters(self._get_counted_model(model), class_count, resolution)

    def compute_complexity(self, model, class_count, resolution):
        return compute_model_complexity(self._get_counted_model(model), class_count, resolution)

    def find_export_error(self, model, class_count, resolution):
        return None

    def download_weights(self, model):
        if model.pretrained and str(model.backbone_name).startswith("regnety"):
            raise WeightsError("offline")
        self.downloaded_backbones.add(model.backbone_name)
        return 0

    def measure_throughput(self, candidate, class_count, resolution, batch_size, cpus):
        seconds = (resolution / 64) ** 2 / 70
        if candidate.model.backbone_name != EffPCNetConfig().backbone_name:
            macs = self.compute_complexity(candidate.model, class_count, resolution).macs
            seconds = macs / 2e10 / cpus
        return self.fixed_throughput or Throughput("fp32", seconds, seconds / 4)

    def _get_counted_model(self, model):
        return EffPCNetConfig() if self.merges_layouts and type(model) is EffPCNetConfig else model


def create_result(seconds, score, step=4):
    scores = Scores(**dict.fromkeys(Scores.model_fields, score))
    validation = ValidationRecord(epochs=1, train_loss=1, scores=scores)
    return TrialResult(seconds, step, validation, is_final=step == 4)


def load_space(name, **overrides):
    return Space(read_space(name), overrides)


class Simulation:
    """Runs the compare strategy. `now` is the clock, and `strategy` made the latest plan."""

    def __init__(self, directory):
        self.now = 0.0
        self.resources = ClusterResources(cores=2, gpus=0, memory=24e9, free_memory=20e9)
        self.profiler = SimulatedProfiler()
        self.run = RunDirectory(directory / "run")

    def create_plan(
        self,
        seconds,
        image_count=1000,
        native_size=28,
        overrides=None,
        space=None,
        resume_state=None,
        **keywords,
    ):
        splits = {
            "train": image_count * 7 // 10,
            "val": image_count // 10,
            "test": image_count // 5,
        }
        data = DataSummary.model_construct(
            classes={"a": 1, "b": 1}, splits=splits, native_size=native_size
        )
        keywords = dict.fromkeys(["trials", "max_params", "max_macs"]) | keywords
        options = SearchConfig(
            seconds=seconds, seed=0, metric="auc", overrides={}, keep=2, **keywords
        )
        self.profiler.merges_layouts = not (options.max_params or options.max_macs)
        deadline = seconds or math.inf
        context = PlanningContext(
            data, options, self.resources, self.profiler, lambda: self.now, deadline, resume_state
        )
        space = space or load_space("effpcnet_placement", **overrides or {})
        self.strategy = CompareStrategy(space, context)
        return self.strategy.plan

    @contextmanager
    def open_controller(self, executor=None):
        plan, resume_state = self.strategy.plan, self.strategy.context.resume_state
        rows = np.arange(plan.train_image_count)
        split = TrainingSplit(0, None, ImageDataset(None, rows, rows % 2), None)
        splits = SplitProvider([split] * plan.fit_count, rows, ["a", "b"])
        with self.run.open_writer(is_new=True) as writer:
            self.strategy.session = SearchSession(writer, None, splits, executor, lambda _: None)
            controller = SearchController(self.strategy, lambda _: None)
            controller.restore_trials(resume_state.trials if resume_state else [], set())
            yield controller

    def run_trials(self, slowdown=1.0):
        """Run the latest plan with trials `slowdown` times as long as estimated. Return them."""
        plan, registry, running = self.strategy.plan, self.strategy.registry, []
        self.now += 15
        if plan.backbone_plan:
            self.now += plan.backbone_plan.estimate_trial_seconds(plan.reference_candidates[0])
        with self.open_controller() as controller:
            while True:
                while len(running) < plan.workers.concurrency and (
                    spec := controller.start_next_trial()
                ):
                    estimate = plan.estimate_trial_seconds(registry.candidates[spec.trial_id])
                    seconds = min(slowdown * estimate, spec.seconds)
                    heapq.heappush(running, (self.now + seconds, spec.trial_id, seconds))
                    spec.weights_files[0].touch()
                if not running:
                    assert not self.strategy.has_deferred_trials
                    return list(registry.trials.values())
                self.now, trial_id, seconds = heapq.heappop(running)
                controller.handle_event(trial_id, create_result(seconds, trial_id % 5 / 10))
