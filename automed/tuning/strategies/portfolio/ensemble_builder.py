"""Building an ensemble of a portfolio's trials, within the user's limits and the time left."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray

from automed.exporting.latency import measure_latency
from automed.models.ensemble import Ensemble, build_network, list_networks
from automed.models.network import Network
from automed.run_store.schema import EnsembleMember, EnsembleRecord
from automed.stats.metrics import Probabilities, compute_scores
from automed.stats.thresholds import fit_decision_weights
from automed.training.context import WorkerContext
from automed.training.device import get_default_device
from automed.training.image_dataset import ImageDataset
from automed.training.inference import compute_logits
from automed.training.loop import move_to_device
from automed.tuning.ensemble_selection import EnsembleWeights, select_ensemble_weights
from automed.tuning.registry import TrialRegistry
from automed.tuning.scoring import (
    SelectedModel,
    get_next_evaluation_number,
    is_better_than_previous,
)
from automed.tuning.strategies.base import SearchSession
from automed.tuning.strategies.portfolio.plan import PortfolioPlan

# Of an ensemble without --max-params. Export holds several copies of the weights in memory.
_DEFAULT_MAX_PARAMETERS = 400e6


@dataclass
class EnsembleBuilder:
    """Selects trials from their stored validation predictions, and assembles their networks."""

    session: SearchSession
    registry: TrialRegistry
    plan: PortfolioPlan
    estimate_scoring_seconds: Callable[[int], float]  # for one network of a trial
    max_scoring_seconds: float
    max_network_count: float = math.inf

    def select_ensemble(self) -> SelectedModel | None:
        """Save and return the ensemble. Return None if the run's previous model is as good."""
        session, run, record = self.session, self.session.run, self.session.run.read_record()
        options, all_rows = (
            record.options,
            np.concatenate([s.val.rows for s in session.splits.base_splits]),
        )
        rows = np.unique(all_rows)
        labels = session.dataset.labels[rows]
        predictions = {
            trial_id: _average_by_image(all_rows, np.load(run.get_held_out_file(trial_id)))
            for trial_id, trial in self.registry.trials.items()
            if trial.state == "complete" and run.get_held_out_file(trial_id).exists()
        }
        latency = None
        while True:
            selection = select_ensemble_weights(
                predictions, labels, options.metric, self._allows_trials
            )
            ensemble, members = self._assemble_networks(selection, record.family)
            if not options.max_latency:
                break
            latency = measure_latency(ensemble, record.preprocessing.shape)
            if latency <= options.max_latency:
                break
            # The exported graph is slower than the sum of its members, so the next must be smaller.
            if len(members) > 1:
                self.max_network_count = len(members) - 1
            elif len(predictions) > 1:
                del predictions[members[0].trial]
            else:
                session.log_progress(
                    f"No model meets --max-latency; the selected one takes {1000 * latency:.1f} ms"
                )
                break

        decision = fit_decision_weights(
            options, session.dataset.classes, labels, selection.probabilities
        )
        if not is_better_than_previous(
            record, compute_scores(labels, selection.probabilities, decision)
        ):
            return None
        subject = "the ensemble of trials" if len(selection.weights) > 1 else "trial"
        session.log_progress(f"Scoring {subject} {', '.join(map(str, selection.weights))}")
        ensemble.save_weights(run.get_final_weights_file(get_next_evaluation_number(record)))
        trials = [self.registry.trials[member.trial] for member in members]
        return SelectedModel(
            trial_id=members[0].trial,
            predict=partial(self._predict_images, ensemble),
            val_rows=rows,
            val_probabilities=selection.probabilities,
            decision=decision,
            ensemble=EnsembleRecord(
                members=members,
                parameters=sum(trial.parameters for trial in trials),
                macs=sum(trial.macs for trial in trials),
                latency=latency,
                held_out_images=len(labels),
                folds=self.plan.folds,
            ),
        )

    def _predict_images(self, ensemble: Ensemble, images: ImageDataset) -> Probabilities:
        function = partial(_compute_member_logits, list_networks(ensemble), images)
        logits = self.session.executor.call_function(function)
        return ensemble.combine_logits(logits).softmax(dim=1).numpy()

    def _allows_trials(self, trial_ids: list[int]) -> bool:
        is_small = len(trial_ids) <= self.plan.config.max_ensemble_trials
        return is_small and self._allows_networks(dict.fromkeys(trial_ids, 1))

    def _allows_networks(self, network_counts: dict[int, int]) -> bool:
        """Return whether so many networks of each trial satisfy all limits together."""
        context, trials = self.plan.context, self.registry.trials

        def measure_member_latency(trial_id: int) -> float:
            model, resolution = (
                self.registry.candidates[trial_id].model,
                trials[trial_id].resolution,
            )
            return context.profiler.measure_latency(model, len(context.data.classes), resolution)

        limits: list[tuple[float | None, Callable[[int], float]]] = [
            (self.max_network_count, lambda _: 1),
            (context.options.max_params or _DEFAULT_MAX_PARAMETERS, lambda i: trials[i].parameters),
            (context.options.max_macs, lambda i: trials[i].macs),
            (context.options.max_latency, measure_member_latency),
            (self.max_scoring_seconds, self.estimate_scoring_seconds),
        ]
        return all(
            limit is None or sum(n * get_cost(i) for i, n in network_counts.items()) <= limit
            for limit, get_cost in limits
        )

    def _assemble_networks(
        self, selection: EnsembleWeights, family: str
    ) -> tuple[Ensemble, list[EnsembleMember]]:
        """Use all fits of a trial where the limits allow, so that every image was trained on."""
        run, class_count = self.session.run, len(self.session.dataset.classes)
        network_counts = dict.fromkeys(selection.weights, 1)
        members, networks = [], []
        for trial_id, weight in selection.weights.items():
            trial, files = self.registry.trials[trial_id], run.list_weights_files(trial_id)
            if self._allows_networks(network_counts | {trial_id: len(files)}):
                network_counts[trial_id] = len(files)
            member = EnsembleMember(
                trial=trial_id,
                weight=weight / network_counts[trial_id],
                family=family,
                model=trial.model,
                resolution=trial.resolution,
            )
            for file in files[: network_counts[trial_id]]:
                network = build_network(family, trial.model, class_count, trial.resolution)
                networks.append(network.load_weights(file))
                members.append(member)
        ensemble = Ensemble(networks, class_count).eval()
        ensemble.weights.copy_(torch.tensor([member.weight for member in members]))
        ensemble.bias.copy_(torch.from_numpy(selection.bias))
        return ensemble, members


def _compute_member_logits(
    networks: list[Network], images: ImageDataset, context: WorkerContext
) -> list[torch.Tensor]:
    device = get_default_device()
    return [
        compute_logits(move_to_device(network, device), images, context=context)
        for network in networks
    ]


def _average_by_image(rows: NDArray[np.int64], probabilities: Probabilities) -> Probabilities:
    """Average the repeated predictions of each image, and sort the images by dataset index."""
    _, image_indices, counts = np.unique(rows, return_inverse=True, return_counts=True)
    mean = np.zeros((len(counts), probabilities.shape[1]), np.float32)
    np.add.at(mean, image_indices, probabilities / counts[image_indices, None])
    return mean
