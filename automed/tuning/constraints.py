"""Whether a candidate can be built, satisfies the `--max-*` limits and exports to ONNX."""

import math
from dataclasses import dataclass

from automed.core.config import SearchConfig
from automed.core.errors import describe_error
from automed.core.units import format_count
from automed.models.complexity import ModelComplexity
from automed.space.space import Candidate
from automed.tuning.profiling import Profiler

EXPORT_VIOLATION = "cannot be exported to ONNX"
_INPUT_SIZE_ERRORS = (RuntimeError, AssertionError, ValueError)  # how models reject a resolution


@dataclass(frozen=True)
class ModelConstraints:
    """The user's limits, evaluated at one resolution."""

    options: SearchConfig
    profiler: Profiler
    class_count: int
    resolution: int  # for candidates that specify none

    def get_resolution(self, candidate: Candidate) -> int:
        """Return the input size of the candidate's model, in pixels."""
        return candidate.model.input_side(candidate.training_config.resolution or self.resolution)

    def count_parameters(self, candidate: Candidate) -> float:
        """Return the parameter count, or infinity if the model cannot be built."""
        resolution = self.get_resolution(candidate)
        try:
            return self.profiler.count_parameters(candidate.model, self.class_count, resolution)
        except _INPUT_SIZE_ERRORS:
            return math.inf

    def compute_complexity(self, candidate: Candidate) -> ModelComplexity:
        """Return the parameter, MAC and activation counts for one image."""
        resolution = self.get_resolution(candidate)
        return self.profiler.compute_complexity(candidate.model, self.class_count, resolution)

    def find_violation(self, candidate: Candidate) -> str | None:
        """Return why the candidate must not be trained, as a predicate phrase, or None."""
        options, resolution = self.options, self.get_resolution(candidate)
        arguments = (candidate.model, self.class_count, resolution)
        try:
            parameter_count = self.profiler.count_parameters(*arguments)
            if options.max_params and parameter_count > options.max_params:
                return f"has {format_count(parameter_count)} parameters, more than --max-params"
            macs = self.compute_complexity(candidate).macs
        except _INPUT_SIZE_ERRORS as error:
            return f"does not run at {resolution} px ({describe_error(error)})"
        if options.max_macs and macs > options.max_macs:
            return f"needs {format_count(macs)} MACs at {resolution} px, more than --max-macs"
        if self.profiler.find_export_error(*arguments):
            return EXPORT_VIOLATION
        if options.max_latency:
            seconds = self.profiler.measure_latency(*arguments)
            if seconds > options.max_latency:
                return f"takes {1000 * seconds:.1f} ms at {resolution} px, more than --max-latency"
        return None
