from fractions import Fraction

import numpy as np
import pytest

from trialyard.model.errors import InvalidRequestError
from trialyard.model.quantities import STEP, describe, from_units, memory_bytes, parse_amounts, to_units


@pytest.mark.parametrize(
    ("amount", "units"),
    [
        (1 / 3, 3333),
        (2 / 3, 6666),
        (Fraction(1, 3), 3333),
        (0.1 + 0.7, 8000),
        (np.float32(0.7), 7000),
        (np.int64(2), 20_000),
        (10_000_000.0001, 100_000_000_001),
    ],
)
def test_amounts_round_down_to_rays_step_but_not_for_a_floats_own_error(amount, units):
    assert to_units("CPU", amount) == units


def test_every_step_survives_a_trip_through_floats():
    assert all(to_units("CPU", from_units(units)) == units for units in range(2 * STEP))


@pytest.mark.parametrize(
    ("name", "amount", "says"),
    [
        ("CPU", 0.00001, "the smallest amount is 0.0001"),
        ("CPU", 1e16, "the limit is"),
        ("memory", 0.5, "'0.5GiB'"),
    ],
)
def test_an_amount_is_never_silently_made_zero_or_cut(name, amount, says):
    with pytest.raises(InvalidRequestError, match=says):
        to_units(name, amount)


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("4GiB", 4 * 2**30),
        (" 1.5 gib ", 3 * 2**29),
        ("512Mi", 2**29),
        ("4GB", 4 * 10**9),
        ("4G", 4 * 10**9),
        ("1e9", 10**9),
        ("100", 100),
    ],
)
def test_memory_may_be_text(text, size):
    assert memory_bytes(text) == size


@pytest.mark.parametrize("text", ["", "GiB", "1,5GiB", "-1GiB", "4 gigs", "4GiB2"])
def test_text_that_is_no_size_is_refused_with_an_example(text):
    with pytest.raises(InvalidRequestError, match="such as '4GiB'"):
        memory_bytes(text)


@pytest.mark.parametrize(
    ("given", "says"),
    [
        ({"": 1}, "not empty"),
        ({"a\n": 1}, "control character"),
        ({"a" * 129: 1}, "the limit is 128"),
        ({f"r{i}": 1 for i in range(65)}, "the limit is 64"),
    ],
)
def test_names_are_few_short_and_printable(given, says):
    with pytest.raises(InvalidRequestError, match=says):
        parse_amounts(given, "resources")


def test_messages_name_built_in_resources_first_and_memory_as_a_size():
    amounts = parse_amounts({"A100": 1, "memory": "1.5GiB", "gpu": 0.25, "cpu": 2}, "resources")
    assert describe(amounts) == "2 CPU + 0.25 GPU + 1.5 GiB memory + 1 A100"
