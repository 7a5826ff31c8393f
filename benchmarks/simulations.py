"""Checks confidence intervals and verdicts against known true values. Prints Markdown tables.

python benchmarks/simulations.py --runs 1000
"""

import argparse
import sys
from pathlib import Path

from tables import print_header, print_row

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.simulated import (
    CLASSIFIER_SCENARIOS,
    SEARCH_SCENARIOS,
    estimate_coverage,
    estimate_detection_rates,
)

_EFFECT_SIZE = 0.6  # added to the separation of the classes, in standard deviations


def print_coverage(run_count: int) -> None:
    """Print the coverage of each metric's 95% CI, in `run_count` simulations per scenario."""
    coverages = [
        estimate_coverage(scenario, run_count) for scenario in CLASSIFIER_SCENARIOS.values()
    ]
    print_header("metric", *CLASSIFIER_SCENARIOS)
    for metric in dict.fromkeys(metric for coverage in coverages for metric in coverage):
        print_row(
            metric,
            *(f"{coverage[metric]:.1%}" if metric in coverage else "" for coverage in coverages),
        )


def print_detection_rates(run_count: int) -> None:
    """Print the verdicts' error rates, in `run_count` searches with and without a true effect."""
    print_header("search", "false-positive rate", "detection rate", "CI coverage")
    for name, scenario in SEARCH_SCENARIOS.items():
        without_effect = estimate_detection_rates(scenario, 0, run_count)
        with_effect = estimate_detection_rates(scenario, _EFFECT_SIZE, run_count)
        rates = without_effect.any, with_effect.detection_rate, with_effect.coverage
        print_row(name, *(f"{rate:.1%}" for rate in rates))


def main() -> None:
    """Print both tables."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=1000, help="simulations per scenario")
    run_count = parser.parse_args().runs

    print_coverage(run_count)
    print()
    print_detection_rates(run_count)


if __name__ == "__main__":
    main()
