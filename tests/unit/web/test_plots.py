import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trialyard.web.plots import CategoryAxis, NumberAxis, plottable


@pytest.mark.parametrize(
    ("values", "is_log", "labels"),
    [
        ([0.0, 0.3, 1.0], False, ["0", "0.2", "0.4", "0.6", "0.8", "1"]),
        ([1, 2, 3], False, ["1", "2", "3"]),
        ([1e-5, 1e-3, 1e-1], True, ["1e-05", "0.0001", "0.001", "0.01", "0.1"]),
        ([1, 50, 100], False, ["20", "40", "60", "80", "100"]),
        ([0.9999991, 0.9999995], False, [f"0.999999{last}" for last in "12345"]),
        ([7.5, 7.5], False, ["7.5"]),
    ],
)
def test_ticks_are_round_numbers_on_a_fitting_scale(values, is_log, labels):
    axis = NumberAxis(values, 0, 100)
    assert (axis.is_log, [tick.label for tick in axis.ticks]) == (is_log, labels)


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.lists((st.floats() | st.integers()).filter(plottable), min_size=1, max_size=6))
def test_any_numbers_land_inside_the_plot_in_order(values):
    axis = NumberAxis(values, 0, 100)
    places = [axis.at(value) for value in sorted(values)]
    assert places == sorted(places)
    assert all(0 <= place <= 100 for place in places + [tick.at for tick in axis.ticks])
    assert 1 <= len({tick.label for tick in axis.ticks}) == len(axis.ticks) <= 8


def test_categories_that_are_numbers_go_in_their_order_and_others_stay_apart():
    assert [tick.label for tick in CategoryAxis([128, 64, 1024], 0, 90).ticks] == ["64", "128", "1024"]
    assert len(CategoryAxis([1, "1", True, None], 0, 90).ticks) == 4
