import pytest

from trialyard.model.errors import InvalidRequestError
from trialyard.model.labels import mismatch, parse_labels, parse_selector

NODES = {"east": {"zone": "east"}, "west": {"zone": "west"}, "north": {"zone": "north"}, "bare": {}}


@pytest.mark.parametrize(
    ("expression", "matching"),
    [
        ("west", "west"),
        ("!west", "east north bare"),
        ("in(east,west)", "east west"),
        ("in( east, west )", "east west"),
        ("!in(east,west)", "north bare"),
        ("West", ""),
    ],
)
def test_a_selector_matches_in_rays_syntax(expression, matching):
    selector = parse_selector({"zone": expression})
    assert [name for name, labels in NODES.items() if not mismatch(selector, labels)] == matching.split()


def test_every_part_must_match_and_the_one_that_fails_is_named():
    selector = parse_selector({"zone": "west", "ray.io/market-type": "!spot"})
    assert mismatch(selector, {"zone": "west", "ray.io/market-type": "spot"}) == (
        "ray.io/market-type",
        "!spot",
    )


@pytest.mark.parametrize(
    ("parse", "given", "says"),
    [
        (parse_selector, {"zone": "in(a,b"}, "write one of 'v'"),
        (parse_selector, {"zone": "in()"}, "write one of 'v'"),
        (parse_selector, {"zone": "a,b"}, "write one of 'v'"),
        (parse_selector, {"zone": "in(" + "a," * 10**5}, "write one of 'v'"),
        (parse_selector, {"rack": 7}, "Quote it"),
        (parse_selector, "zone=west", "must be a mapping"),
        (parse_labels, {"my zone": "west"}, "a key is up to 63"),
        (parse_labels, {"zone": "!west"}, "a value is up to 63"),
    ],
    ids=lambda each: str(each)[:30] if not callable(each) else None,
)
def test_bad_labels_and_selectors_are_refused_with_the_rule(parse, given, says):
    with pytest.raises(InvalidRequestError, match=says):
        parse(given)
