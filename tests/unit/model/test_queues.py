import pytest

from trialyard.model.errors import InvalidRequestError
from trialyard.model.queues import QueueConfig, parse_queues


def test_the_default_queue_always_exists_and_can_be_configured():
    assert parse_queues(None) == {"default": QueueConfig()}
    assert parse_queues({"bare": None}) == {"default": QueueConfig(), "bare": QueueConfig()}
    assert parse_queues({"default": {"weight": 3}}) == {"default": QueueConfig(weight=3)}


def test_a_limit_of_zero_forbids_and_a_guarantee_of_zero_is_none():
    settings = {"guarantee": {"gpu": 4, "a": 0}, "limit": {"GPU": 8, "a": 0}, "weight": 2, "max_priority": 0}
    assert parse_queues({"q": settings})["q"] == QueueConfig({"GPU": 40_000}, {"GPU": 80_000, "a": 0}, 2, 0)


@pytest.mark.parametrize(
    ("settings", "says"),
    [
        ({"garantee": {"GPU": 1}}, "Did you mean 'guarantee'?"),
        ({"garantee": None}, "Did you mean 'guarantee'?"),
        ({"guarantee": {"GPU": 4}, "limit": {"GPU": 2}}, "guarantee of 4 GPU is above its limit of 2 GPU"),
        ({"limit": 8}, "limit must map resource names to amounts"),
        ({"limit": {"GPU": -1}}, "GPU must be at least 0"),
        ({"weight": 0}, "weight must be at least 0.001"),
        ({"max_priority": 1.5}, "max_priority must be a whole number"),
        ({"max_priority": 10**20}, "max_priority must lie within"),
        ([1], "must be a mapping"),
    ],
    ids=str,
)
def test_bad_settings_are_refused_naming_the_queue(settings, says):
    with pytest.raises(InvalidRequestError, match=r"^Queue 'q': ") as caught:
        parse_queues({"q": settings})
    assert says in str(caught.value)


@pytest.mark.parametrize(("name", "meant"), [("GPUs", "GPU"), ("num_gpus", "GPU"), ("cpus", "CPU")])
def test_a_quota_that_would_miss_its_resource_by_a_letter_is_refused(name, meant):
    with pytest.raises(InvalidRequestError, match=f"Write {meant}"):
        parse_queues({"research": {"limit": {name: 8}}})
