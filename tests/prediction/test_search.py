"""The search for the examples needed, against curves whose answers are known."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ntklab.prediction.search import fewest_examples


@given(st.integers(1, 5000), st.integers(1, 3000), st.floats(0.2, 2), st.sampled_from([1, 2.2]))
def test_a_power_law_is_solved_from_any_start(first, needed, power, closeness):
    target = (needed - 0.5) ** -power
    search = fewest_examples(lambda p: 1.0 * p**-power, target, [first], 5000, closeness)
    assert search.samples == needed and len(search.errors) < 30


def test_it_does_not_step_over_the_sizes_between_too_few_and_divergence():
    search = fewest_examples(lambda p: np.where(p < 120, 1 / p, np.nan), 0.01, [16], 750, 2.2)
    assert search.samples == pytest.approx(100, abs=1)


def test_a_target_out_of_reach_and_a_curve_that_rises_again():
    search = fewest_examples(lambda p: 1 / p, 1e-4, [16], 750)
    assert search.samples is None and search.lowest == 1 / 750
    peaked = fewest_examples(lambda p: np.where(abs(p - 50) < 11, 1, 1 / p), 0.05, range(5, 100, 5))
    assert peaked.samples == 20 and "between about 40 and 60" in peaked.rises_again()
