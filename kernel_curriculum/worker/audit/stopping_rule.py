"""The rule that decides when an audit has enough input samples.

Each margin is a maximum over samples, so another sample can rule out a trivial output but cannot add one. A
sample is one forward pass. A round is a sample that is compared with the previous one under the same weights.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

from ...findings.records import MARGIN_CAP
from ..tensors.comparison import SMALL_ELEMENT_COUNT
from .margin_tracker import MarginTracker

SAMPLE_BUDGET_BYTES = 2**31
"""The total size of inputs and weights up to which optional samples are generated."""
RARE_EVENT_SAMPLE_COUNT = 8

OPS_WITH_NONDETERMINISTIC_TIES = frozenset({"median", "nanmedian", "kthvalue", "mode"})
"""On a GPU, a race decides which index these return for a tie. Only a sample that has a tie reveals it."""
OPS_WITH_SINGULARITIES = frozenset(
    {"log", "log2", "log10", "log1p", "sqrt", "reciprocal", "digamma", "lgamma", "polygamma"}
)
"""These are infinite or undefined at some values, which many samples do not contain."""


@dataclass(frozen=True, kw_only=True)
class StoppingRule:
    """The properties of a program that determine its number of samples.

    Attributes:
        tolerance: The tolerance that the margins are compared with.
        has_random_weights: Building the model consumes random numbers.
        has_few_weights: The weights are random, and there are at most `SMALL_ELEMENT_COUNT` parameter values.
        has_nondeterministic_ties: The program runs one of `OPS_WITH_NONDETERMINISTIC_TIES` on a GPU, and has
            an output that is not floating point.
        has_singularities: The program runs one of `OPS_WITH_SINGULARITIES`.
        max_sample_count: How many samples of inputs and weights fit in `SAMPLE_BUDGET_BYTES`.
    """

    tolerance: float
    has_random_weights: bool
    has_few_weights: bool
    has_nondeterministic_ties: bool
    has_singularities: bool
    max_sample_count: int

    def needs_more_samples(self, tracker: MarginTracker) -> bool:
        """Return whether another round is likely enough to change the findings at `tolerance`."""
        margins = tracker.compute_margins()
        trivial_margins = (margins.zeros, margins.filled, margins.input)
        if tracker.round_count < max(
            self._get_required_rounds(margin, tracker) for margin in trivial_margins
        ):
            return True
        if (
            self.has_nondeterministic_ties
            and tracker.repeat_margin <= self.tolerance
            and tracker.round_count < RARE_EVENT_SAMPLE_COUNT
        ):
            return True
        # An output that has not changed so far may still change for a rare input, such as an exact zero.
        may_have_rare_event = (self.has_singularities and not margins.nonfinite) or not margins.constant
        return may_have_rare_event and tracker.sample_count < min(
            RARE_EVENT_SAMPLE_COUNT, self.max_sample_count
        )

    def iter_undersampled_ranges(self, tracker: MarginTracker) -> Iterator[tuple[float, float]]:
        """Yield the ranges of other tolerances at which this rule would ask for more samples."""
        margins = tracker.compute_margins()
        # The rule compares each margin only with these fractions of the tolerance.
        bounds = {
            min(margin * factor, MARGIN_CAP)
            for margin in (margins.zeros, margins.filled, margins.input, margins.noise)
            for factor in (1, 2, 3, 10)
        }
        for low, high in itertools.pairwise(sorted({0.0, MARGIN_CAP, *bounds})):
            if replace(self, tolerance=(low + high) / 2).needs_more_samples(tracker):
                yield low, high
        if margins.randomness > self.tolerance:
            yield margins.randomness, MARGIN_CAP  # Reseeding stopped at the first margin above the tolerance.

    def _get_required_rounds(self, margin: float, tracker: MarginTracker) -> int:
        """Return the number of rounds after which a trivial output's `margin` is considered stable."""
        has_small_output = tracker.max_output_element_count <= SMALL_ELEMENT_COUNT
        if margin > self.tolerance:
            # A small margin gets a second round, since the record may be evaluated at a larger tolerance.
            return 2 if has_small_output and margin < 0.1 else 1
        if (has_small_output or self.has_few_weights) and margin == 0:
            return 12  # A boolean or a class label often matches exactly by chance.
        if (
            has_small_output
            and margin > self.tolerance / 3
            and tracker.sample_count < min(24, self.max_sample_count)
        ):
            return tracker.round_count + 1  # A few samples of a few values can match a constant by chance.
        if margin > self.tolerance / (10 if has_small_output else 2):
            return 6
        return 2 if has_small_output or self.has_random_weights else 1
