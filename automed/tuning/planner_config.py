"""The heuristics that planning and scheduling use. Fractions are of the time budget."""

from dataclasses import dataclass


@dataclass(frozen=True)
class PlannerConfig:
    """Estimated overheads, and the thresholds of both strategies."""

    # Overheads
    fit_overhead_seconds: float = 1  # building a model and saving its weights
    worker_start_seconds: float = 7  # importing torch in a new worker
    ray_start_seconds: float = 12  # includes the start of the first workers
    max_start_seconds: float = 45  # any longer delay was spent waiting for cluster capacity

    # Search
    validations_per_trial: int = 4  # a trial can be pruned at the first and the second
    max_rejected_proposals: int = 8  # consecutive candidates that are too slow for the time left
    max_failures_without_success: int = 20
    resolutions: tuple[int, ...] = (32, 48, 64, 80, 96, 112, 128, 160, 192, 224, 288, 384)
    min_resolution: int = 48  # pixels; a lower one is used only to satisfy the --max-* limits

    # The compare strategy
    compare_shutdown_seconds: float = 6  # writing the results and the report, and exiting
    compare_core_exponent: float = 0.5  # N times the cores train N**exponent times as fast
    default_trial_count: int = 8
    max_pretrained_epochs: float = 20  # of a trial, and again of the final fit
    max_scratch_epochs: float = 100
    min_images_per_trial: int = 640  # a shorter trial is uninformative, so fewer are planned
    min_images_per_fit: int = 160  # under --repeats or --folds
    min_val_images: int = 256  # that trials are ranked on
    max_validation_fraction: float = 0.15  # of one fit
    max_final_fit_fraction: float = 0.35
    min_retained_epoch_fraction: float = 0.4  # of the others' epochs, when a slow model is added
    upsampling_epoch_factor: float = 3  # upsampling adds no detail, so it must be cheap
    head_fit_seconds: float = 1.2  # one fit on a shared backbone
    max_head_fraction: float = 0.3
    max_patch_fraction: float = 0.3  # for extracting the features of patches

    # The portfolio strategy
    portfolio_shutdown_seconds: float = 4  # as compare_shutdown_seconds
    portfolio_core_exponent: float = 0.8  # N times the cores predict N**exponent times as fast
    macs_per_activation: float = 100  # take as long as writing and reading one activation
    reference_resolution: int = 96  # smaller images gain from upsampling to this size
    min_probe_resolution: int = 80  # below it, fewer images at a larger size give a better probe
    min_probe_count: int = 5  # that the probe resolution must leave time for
    probe_fraction: float = 0.25  # if fine-tuning follows
    probe_head_seconds: float = 1.5  # building a linear probe and fitting its head
    first_probe_seconds: float = 25  # so that a model exists within the first minute
    max_scoring_fraction: float = 0.2
    max_ray_start_fraction: float = 0.12  # beyond it, trials run in this process instead
    min_fine_tune_seconds: float = 15
    max_fine_tune_epochs: float = 30
    round_count_exponent: float = 0.4  # extra time goes more to longer trials than to more trials
    min_slot_fraction: float = 0.4  # of the planned time of a trial; with less, none is started
    max_relative_cost: float = 4  # a costlier model than the reference trains too briefly
    reliable_val_images: int = 500  # a smaller validation split calls for cross-validation
    max_val_images: int = 5000
    fold_count: int = 4
    small_dataset_images: int = 1500  # outside the test split; always cross-validated
    max_ensemble_trials: int = 8
