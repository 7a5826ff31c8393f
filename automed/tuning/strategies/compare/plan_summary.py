"""Describing the plan of a comparison to the user."""

from automed.core.console import logger
from automed.core.units import format_duration
from automed.execution.resources import WorkerAllocation
from automed.models.network import get_patch_settings
from automed.space.space import Space
from automed.tuning.strategies.compare.plan import ComparePlan


def describe_exclusions(plan: ComparePlan, space: Space) -> list[str]:
    """Return one note for each reason that the plan excludes candidates for."""
    by_reason: dict[str, list[str]] = {}
    for group, reason in plan.excluded_groups.items():
        by_reason.setdefault(reason, []).append(group)
    notes = [f"Left out {', '.join(groups)}: {reason}." for reason, groups in by_reason.items()]
    patch_count = max(get_patch_settings(c.model)[1] for c in space.boundary_candidates)
    if plan.max_patches and patch_count > plan.max_patches:
        notes.append(f"Left out patches above {plan.max_patches}: too slow for --time.")
    return notes


def log_plan_summary(plan: ComparePlan, notes: list[str]) -> None:
    """Log `notes` and the plan, and warn if the plan exceeds the time limit."""
    for note in notes:
        logger.warning(note)
    training_plan, now = plan.backbone_plan or plan, plan.context.clock()
    candidate, workers = training_plan.reference_candidates[0], training_plan.workers
    epochs = training_plan.resolve_training_config(candidate).epochs
    seconds = training_plan.estimate_trial_seconds(candidate)
    length = f"{epochs:.3g} epochs at {plan.constraints.get_resolution(candidate)} px"
    if plan.fit_count > 1:
        length = f"{plan.fit_count} × {length}"  # noqa: RUF001
    duration, device = f"about {format_duration(seconds)}", _describe_device(workers)
    if plan.backbone_plan:
        summary = f"a shared backbone of {length} ({duration}) on {device}, then one head per trial"
    elif plan.trial_count == 1:
        summary = f"{length} ({duration}) on {device}"
    else:
        concurrency = f"{workers.concurrency} at a time"
        summary = f"trials of {length} ({duration} each), {concurrency}, each on {device}"
    logger.info(f"Plan: {summary}")
    if plan.val_image_count < plan.context.data.splits["val"] and plan.trial_count > 1:
        count = plan.val_image_count
        logger.info(f"Trials are ranked on {count:,} of the validation images, to save time.")
    if plan.scoring_seconds > plan.training_deadline - now:
        duration = format_duration(plan.scoring_seconds)
        logger.warning(f"Scoring the best model alone takes about {duration}; raise --time.")
    elif now + 0.9 * seconds > training_plan.training_deadline:
        logger.warning("The planned training exceeds --time, so trials will be shortened.")


def _describe_device(workers: WorkerAllocation) -> str:
    cpus, gpus = workers.cpus_per_worker, workers.gpus_per_worker
    if gpus:
        device = f"{gpus:g} of a GPU" if gpus < 1 else "a GPU"
    else:
        device = f"{cpus} cores" if cpus > 1 else "1 core"
    return f"{workers.world_size} workers with {device} each" if workers.world_size > 1 else device
