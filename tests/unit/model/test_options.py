import math

import pytest

from trialyard.model.errors import InvalidRequestError
from trialyard.model.options import DECLARED, cast_options, resolve_options

DEFAULTS = {"queue": "default", "priority": 0, "grace_period": 30, "node_wait_timeout": 0}


def test_what_is_not_given_gets_its_default():
    assert resolve_options(None).as_dict() == resolve_options({}).as_dict() == DEFAULTS
    given = {"priority": -3, "grace_period": 0.5}
    assert resolve_options(given).as_dict() == DEFAULTS | given


def test_each_option_is_declared_with_a_type_and_help():
    assert [each.type for each in DECLARED.values()] == [str, int, float, float]
    assert all(each.metadata["help"] for each in DECLARED.values())


@pytest.mark.parametrize(
    ("given", "says"),
    [
        ({"priorty": 1}, "Did you mean 'priority'?"),
        ({"x": 1}, "The options are queue, priority, grace_period, node_wait_timeout."),
        ({"priority": "10"}, "priority must be a whole number"),
        ({"priority": 1.5}, "priority must be a whole number"),
        ({"priority": True}, "priority must be a whole number"),
        ({"priority": 10**10}, "must lie within"),
        ({"grace_period": -1}, "must be at least 0"),
        ({"node_wait_timeout": math.nan}, "must be a finite number"),
        ({"queue": None}, "must be text"),
        ("priority=1", "must be a mapping"),
    ],
    ids=str,
)
def test_an_unknown_name_or_a_wrong_type_is_an_error(given, says):
    with pytest.raises(InvalidRequestError) as caught:
        resolve_options(given)
    assert says in str(caught.value)


def test_options_typed_as_text_are_cast_to_their_types():
    assert cast_options("queue=7, priority = -2;grace_period=1.5,") == {
        "queue": "7",
        "priority": -2,
        "grace_period": 1.5,
    }


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ("priority", "is not name=value"),
        ("priority=high", "is of type int, but got 'high'"),
        ("grace_period=nan", "finite"),
        ("grace-period=1", "Did you mean 'grace_period'"),
        ("priority=1,priority=2", "priority is given twice"),
    ],
)
def test_bad_text_is_refused_with_its_cause(text, says):
    with pytest.raises(InvalidRequestError, match=says):
        cast_options(text)
