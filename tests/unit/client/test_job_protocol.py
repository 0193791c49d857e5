"""A job's side of the protocol, through repeats and new streams."""

import pytest

from trialyard.client.job_protocol import JobProtocol
from trialyard.model.job_updates import (
    JobState,
    LeaseEnded,
    LeaseGranted,
    LeaseOrdered,
    Overrun,
    Place,
    SlotView,
)
from trialyard.model.slots import Ending, Order, SlotActivity
from trialyard.model.specs import JobSpec
from trialyard.rpc import manager_pb2 as pb


@pytest.fixture
def protocol():
    return JobProtocol(JobSpec("key", "name"))


def news(*leases, complete=False):
    places = [pb.Place(node="a", ray_id="ray-a")]
    return pb.JobNews(
        leases=[pb.Lease(id=n, order=int(o), places=places) for n, o in leases], complete=complete
    )


def test_each_update_comes_once_however_often_the_manager_says_it(protocol):
    message = news((1, Order.RETURN), complete=True)
    assert protocol.receive(message) == [
        LeaseGranted(1, 0, (Place("a", "ray-a"),)),
        LeaseOrdered(1, Order.RETURN),
    ]
    assert protocol.receive(message) == []
    assert protocol.receive(news(complete=True)) == [LeaseEnded(1, None)]
    assert protocol.receive(message) == []


def test_a_released_lease_is_named_on_every_stream_until_its_end_is_confirmed(protocol):
    protocol.receive(news((1, Order.KEEP)))
    assert protocol.release(1).returned == protocol.open().returned == [1]
    assert protocol.receive(news((1, Order.EVICT), complete=True)) == []
    assert protocol.open().returned == [1]
    assert protocol.receive(news((1, Order.ENDED))) == []
    assert (protocol.open().returned, protocol.release(1)) == ([], None)


def test_only_the_slots_that_changed_are_sent_but_a_new_stream_gets_all(protocol):
    idle, running = (SlotView(each, 0) for each in (SlotActivity.IDLE, SlotActivity.RUNNING))
    protocol.update(JobState(slots={1: idle, 2: idle}))
    state = JobState(slots={1: idle, 2: running})
    assert [slot.lease for slot in protocol.update(state).slots] == [2]
    assert protocol.update(state) is None
    assert [slot.lease for slot in protocol.open().slots] == [1, 2]


def test_only_a_lease_that_timed_out_says_which_trial_passed_which_limit(protocol):
    protocol.receive(news((1, Order.KEEP), (2, Order.KEEP)))
    leases = [
        pb.Lease(id=number, order=pb.ORDER_ENDED, ending=ending, runs=3, time_limit=90)
        for number, ending in ((1, Ending.TIMED_OUT), (2, Ending.KILLED))
    ]
    assert protocol.receive(pb.JobNews(leases=leases)) == [
        LeaseEnded(1, Ending.TIMED_OUT, Overrun(3, 90)),
        LeaseEnded(2, Ending.KILLED),
    ]
