"""What the driver measures of elastic trials, and tells the manager."""

import json

import pytest

import trialyard as ty
from support.driving import settings_of
from trialyard.executor import actions as act
from trialyard.executor.speed_meter import SpeedMeter
from trialyard.model.errors import InvalidRequestError
from trialyard.model.job_updates import LeaseOrdered, Speed
from trialyard.model.messages import Outcome
from trialyard.model.slots import Order
from trialyard.rpc import convert
from trialyard.rpc import manager_pb2 as pb

ELASTIC = {"resources": ty.Replicas((1, 8)), "adaptive": True, "progress_metric": "samples"}


def report(sweep, slot, seconds, **metrics):
    sweep.handle(after=seconds)
    slot.say(slot.reported(0, saves=True)._replace(metrics=json.dumps(metrics)))


def train(sweep, slot, values, start_seconds=0):
    sweep.handle(after=start_seconds)
    slot.start()
    for value in values:
        report(sweep, slot, 1, samples=value)
    sweep.handle(after=1)


def give_way(sweep, slot):
    sweep.handle(LeaseOrdered(slot.lease, Order.EVICT))
    slot.end(Outcome.PAUSED)


def warnings(sweep):
    return [each.text for each in sweep.shown(act.ShowWarning)]


@pytest.mark.parametrize("goes_on_from", [0, 50])
def test_each_size_gets_its_rate_and_a_restart_counts_as_its_cost_alone(drive, goes_on_from):
    sweep = drive(**ELASTIC)
    train(sweep, slot := sweep.grant(), [10, 20, 30, 40, 50], start_seconds=7)
    give_way(sweep, slot)
    sweep.handle(after=500)
    train(
        sweep,
        slot := sweep.grant(*"aaaa"),
        range(goes_on_from + 30, goes_on_from + 180, 30),
        start_seconds=20,
    )
    speed = sweep.job.slots[slot.lease].speed
    assert speed == Speed(((1, 10), (4, 30)), restart_seconds=20, replica_seconds=20, attempt_seconds=4)
    assert not warnings(sweep)


@pytest.mark.parametrize("given", [{"progress_metric": None}, {"resources": ty.Replicas(1)}])
def test_other_trials_are_not_measured(drive, given):
    sweep = drive(**ELASTIC | given)
    train(sweep, slot := sweep.grant(), range(10))
    assert sweep.job.slots[slot.lease].speed is None


@pytest.mark.parametrize(("name", "rate"), [("training_iteration", 1), ("done/samples", 5)])
def test_the_metric_may_be_nested_or_be_the_number_of_reports(drive, name, rate):
    sweep = drive(**ELASTIC | {"progress_metric": name})
    slot = sweep.grant().start()
    for step in range(6):
        report(sweep, slot, 1, done={"samples": 5 * step})
    assert sweep.job.slots[slot.lease].speed.rates == ((1, rate),)


def test_two_trials_that_restart_at_once_each_get_the_slot_that_was_sized_for_them(drive):
    sweep = drive(num_samples=2, **ELASTIC)
    for slot in [sweep.grant().start(), sweep.grant().start()]:
        give_way(sweep, slot)
    large, small = sweep.grant(*"aaaa", trial=1), sweep.grant(trial=0)
    assert [slot.tasks[0].trial for slot in (small, large)] == [0, 1]


def test_a_metric_that_is_missing_gets_one_warning_with_the_likely_name(drive):
    sweep = drive(num_samples=2, **ELASTIC)
    for slot in [sweep.grant().start(), sweep.grant().start()]:
        for step in range(5):
            report(sweep, slot, 1, sampels=step, samples=float("nan"))
    (warning,) = warnings(sweep)
    assert "no number for the progress_metric 'samples'" in warning and "'sampels'?" in warning


def test_a_metric_that_falls_gets_a_warning_and_no_negative_rate(drive):
    sweep = drive(**ELASTIC)
    train(sweep, slot := sweep.grant(), [10, 20, 30, 0, 10, 20, 30, 40])
    assert sweep.job.slots[slot.lease].speed.rates == ((1, 10),)
    assert ["has fallen" in each for each in warnings(sweep)] == [True]


def test_a_count_that_rises_seldom_is_measured_from_rise_to_rise(drive):
    sweep = drive(**ELASTIC)
    train(sweep, slot := sweep.grant(), [0] * 3 + [1] * 10 + [2] * 10 + [3, 10**400])
    assert sweep.job.slots[slot.lease].speed.rates == ((1, 0.1),)


@pytest.mark.parametrize("pause_at", range(1, 12))
def test_one_pause_as_for_an_evaluation_does_not_count(drive, pause_at):
    sweep = drive(**ELASTIC)
    slot = sweep.grant().start()
    for step in range(14):
        report(sweep, slot, 100 if step == pause_at else 1, samples=10 * step)
        assert sweep.job.slots[slot.lease].speed.rates in ((), ((1, 10),))
    assert sweep.job.slots[slot.lease].speed.rates


@pytest.mark.parametrize(("reports", "report_seconds"), [(10, 1), (200, 0.1), (3, 10)])
def test_regular_pauses_make_no_difference_between_a_short_measurement_and_a_long_one(
    reports, report_seconds
):
    meter, rates = SpeedMeter("samples"), []
    meter.begin(1, None)
    for step in range(20 * reports):
        time = step * report_seconds + step // reports * 10
        meter.note(step * report_seconds, time, time)
        rates += dict(meter.speed.rates).values()
    assert (min(rates), max(rates)) == pytest.approx((1, 1))


def test_a_compilation_after_the_first_report_is_part_of_what_a_resize_costs(drive):
    sweep = drive(**ELASTIC)
    train(sweep, slot := sweep.grant(), [0], start_seconds=7)
    for step in range(1, 6):
        report(sweep, slot, 120 if step == 1 else 1, samples=10 * step)
    assert sweep.job.slots[slot.lease].speed[:2] == (((1, 10),), 127)


@pytest.mark.parametrize(("seconds_away", "rate"), [(10, 8), (700, 6)])
def test_a_new_rate_is_averaged_with_the_old_one_unless_that_is_stale(seconds_away, rate):
    meter = SpeedMeter("samples")
    for size, per_second, seconds in (1, 10, 5), (4, 10, seconds_away), (1, 6, 5):
        meter.begin(size, None)
        for second in range(seconds):
            meter.note(per_second * second, second, second)
    assert dict(meter.speed.rates)[1] == rate


def test_pauses_between_reports_do_not_hide_what_a_resize_costs():
    meter = SpeedMeter("samples")
    meter.begin(1, 0)
    for step, time in enumerate([4, 5, 11, 12, 18]):
        meter.note(step, time, time)
    assert meter.speed.restart_seconds == 3


def test_a_metric_that_never_rises_gets_a_warning(drive):
    sweep = drive(**ELASTIC)
    train(sweep, sweep.grant(), [32] * 70)
    assert ["has stayed at 32" in each for each in warnings(sweep)] == [True]


def test_the_manager_hears_of_a_long_attempt_about_once_a_minute_and_of_its_new_rate():
    meter, speeds = SpeedMeter("samples"), set()
    meter.begin(2, None)
    for second in range(3600):
        meter.note(second + max(0, second - 1800), second, second)
        speeds.add(meter.speed)
    assert len(speeds) < 70 and meter.speed.rates == ((2, pytest.approx(2, rel=0.01)),)


def test_rates_that_fit_no_curve_are_left_out_and_times_that_are_none_are_refused():
    rates = {0: 1, 1: float("nan"), 2: 0, 3: float("inf"), 4: 1e-320, 5: 2.5}
    assert convert.speed_from(pb.Speed(rates=rates)).rates == ((5, 2.5),)
    with pytest.raises(InvalidRequestError, match="finite"):
        convert.speed_from(pb.Speed(restart_seconds=-1))


@pytest.mark.parametrize("name", ["", 5, ["samples"]])
def test_a_progress_metric_that_is_no_name_is_refused(name):
    with pytest.raises(InvalidRequestError, match="progress_metric"):
        settings_of(progress_metric=name)
