import math
from random import Random
from statistics import median

import pytest

from trialyard.model.errors import InvalidRequestError
from trialyard.model.spaces import choice, grid_search, loguniform, randint, uniform


def draws(domain):
    random = Random(0)
    return [domain.draw(random) for _ in range(1000)]


@pytest.mark.parametrize(
    ("domain", "lower", "middle", "upper"), [(uniform(-1, 3), -1, 1, 3), (loguniform(1e-4, 1), 1e-4, 1e-2, 1)]
)
def test_floats_stay_in_bounds_around_their_scales_middle(domain, lower, middle, upper):
    values = draws(domain)
    assert lower <= min(values) < max(values) <= upper
    assert median(values) == pytest.approx(middle, rel=0.3)


def test_randint_excludes_its_upper_bound_and_choice_reaches_every_value():
    assert set(draws(randint(-1, 2))) == {-1, 0, 1}
    assert set(draws(choice(iter(["a", None, (1, 2)])))) == {"a", None, (1, 2)}


def test_a_grid_is_ray_tunes_dict():
    assert grid_search(range(2)) == {"grid_search": [0, 1]}


def test_a_set_is_put_in_an_order_that_every_process_agrees_on():
    assert grid_search(set("qwertyuiop")) == {"grid_search": sorted("qwertyuiop")}


@pytest.mark.parametrize(
    ("make", "arguments", "says"),
    [
        (uniform, (2, 1), "upper bound must be at least 2"),
        (uniform, (0, math.inf), "finite"),
        (loguniform, (0, 1), "must be above 0"),
        (loguniform, ("1e-4", 1), "must be a number"),
        (randint, (3, 3), "which is excluded"),
        (randint, (0, 2.5), "whole number"),
        (choice, ([],), "at least one value"),
        (choice, ("abc",), "takes a list"),
        (grid_search, (3,), "takes a list"),
    ],
)
def test_a_bad_space_is_refused_when_it_is_made(make, arguments, says):
    with pytest.raises(InvalidRequestError, match=says):
        make(*arguments)
