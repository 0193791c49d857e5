import json
import math
import pickle

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trialyard.model.errors import InvalidRequestError
from trialyard.model.resources import Bundles, Learners, Replicas, Resources, layout_of

CPU, GPU = {"CPU": 1}, {"GPU": 1}
WEST = {"zone": "west"}


@pytest.mark.parametrize(
    ("arguments", "bundles"),
    [
        ({}, [CPU]),
        ({"gpus_per_learner": 1}, [CPU | GPU]),
        ({"cpus_per_learner": 4}, [{"CPU": 4}]),
        ({"num_learners": 1, "gpus_per_learner": 1}, [CPU, GPU]),
        ({"num_learners": 3, "cpus_per_learner": 2}, [CPU, *[{"CPU": 2}] * 3]),
        ({"num_learners": 3, "gpus_per_learner": 0.5, "colocate": True}, [CPU, *[{"GPU": 0.5}] * 3]),
        ({"num_learners": 2, "gpus_per_learner": 1, "num_env_runners": 2}, [CPU, CPU, CPU, GPU, GPU]),
        ({"num_learners": 2}, [CPU] * 3),
        ({"num_learners": 1, "cpus_per_learner": 2, "gpus_per_learner": 1}, [CPU, {"CPU": 2, "GPU": 1}]),
        ({"num_learners": (2, 4), "gpus_per_learner": 1}, [CPU, GPU, GPU]),
        ({"main_cpus": 3, "cpus_per_learner": 2}, [{"CPU": 3}]),
        ({"custom_resources_per_learner": {"tpu": 1}}, [{"CPU": 1, "tpu": 1}]),
        (
            {
                "num_env_runners": 1,
                "gpus_per_env_runner": 0.25,
                "custom_resources_per_env_runner": {"sim": 2},
            },
            [CPU, {"CPU": 1, "GPU": 0.25, "sim": 2}],
        ),
    ],
    ids=str,
)
def test_learners_are_laid_out_as_main_process_env_runners_learners(arguments, bundles):
    assert Learners(**arguments).bundles == bundles


def test_a_layout_says_which_bundles_are_ranked_and_how_far_they_may_grow():
    layout = layout_of(Learners((2, 4), gpus_per_learner=1, num_env_runners=3, colocate=True))
    request = layout.request
    assert (layout.env_runners, layout.replicated) == (3, False)
    assert (request.gang, request.spare, request.largest, request.colocate) == (2, 2, 8, True)
    grown = request.sized(7)
    assert (grown.bundles[4:], grown.gang, grown.spare) == (request.bundles[-1:] * 3, 3, 1)


@pytest.mark.parametrize(
    ("form", "bundles"),
    [
        (Resources(), [CPU]),
        (Resources(cpu=0, gpu=2, custom_resources={"a": 0.5, "b": 0}), [{"GPU": 2, "a": 0.5}]),
        (Resources(memory="4GiB"), [{"CPU": 1, "memory": 4 * 2**30}]),
        (Resources(extra_cpu=3), [CPU, {"CPU": 3}]),
        (Resources(extra_gpu=1, extra_memory=5), [CPU, {"GPU": 1, "memory": 5}]),
        (Resources(extra_custom_resources={"a": 1}), [CPU, {"a": 1}]),
        (Resources(extra_custom_resources={"a": 0}), [CPU]),
        (Bundles([{"cpu": 2, "GPU": 0}, {"Gpu": 1, "a": 2}]), [{"CPU": 2}, {"GPU": 1, "a": 2}]),
        (Replicas(2, gpu=1), [CPU | GPU] * 2),
        (Replicas([1, 4]), [CPU]),
    ],
    ids=repr,
)
def test_bundles_have_rays_keys_and_no_zeros(form, bundles):
    assert form.bundles == bundles


@pytest.mark.parametrize(
    ("given", "means"),
    [
        (None, Resources()),
        ({}, Resources()),
        ({"GPU": 1}, Resources(cpu=1, gpu=1)),
        ({"cpu": 2, "Memory": "1KiB"}, Resources(cpu=2, memory=1024)),
        ({"CPU": 0, "EXTRA_GPU": 1, "gpu": 1}, Resources(cpu=0, gpu=1, extra_gpu=1)),
        ({"A100": 1}, Resources(custom_resources={"A100": 1})),
        ({"a": 1, "custom_resources": {"b": 2}}, Resources(custom_resources={"a": 1, "b": 2})),
        ({"label_selector": WEST}, Resources(label_selector=WEST)),
    ],
    ids=repr,
)
def test_a_dict_takes_the_names_of_resources_in_any_case_and_the_rest_as_custom(given, means):
    assert layout_of(given) == layout_of(means)


def test_every_form_takes_a_label_selector():
    forms = [
        Resources(label_selector=WEST),
        Bundles([CPU], label_selector=WEST),
        Replicas(2, label_selector=WEST),
        Learners(2, label_selector=WEST),
    ]
    assert {layout_of(form).request.selector for form in forms} == {(("zone", "west"),)}


@pytest.mark.parametrize("strategy", ["PACK", "SPREAD", "STRICT_PACK", "STRICT_SPREAD"])
def test_bundles_keep_their_strategy(strategy):
    assert layout_of(Bundles([CPU, CPU], strategy)).request.strategy == strategy


def test_forms_are_values():
    custom = {"a": 1}
    form = Resources(custom_resources=custom)
    custom["a"] = form.bundles[0]["CPU"] = 9
    assert {form, pickle.loads(pickle.dumps(form))} == {Resources(custom_resources={"a": 1})}
    assert form != Resources(custom_resources={"a": 1}, label_selector=WEST)
    assert Replicas(2) != Bundles([CPU, CPU])


amounts = st.integers(0, 10**11).map(lambda units: units / 10_000)
gpus = st.integers(0, 10_000).map(lambda units: units / 10_000) | st.integers(0, 8)
customs = st.dictionaries(st.sampled_from(["a", "A", "extra_cpu", "ünï", 'q"\\']), amounts)


@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(
    st.builds(
        Resources,
        cpu=amounts.filter(bool),
        gpu=gpus,
        memory=st.integers(0, 2**49),
        custom_resources=customs,
        extra_cpu=amounts,
        extra_gpu=gpus,
        extra_memory=st.integers(0, 2**49),
        extra_custom_resources=customs,
        label_selector=st.sampled_from([None, WEST, {"gpu": "!in(a,b)"}]),
    )
)
def test_json_round_trips_as_text_and_as_an_object(resources):
    text = resources.to_json()
    assert Resources.from_json(text) == Resources.from_json(json.loads(text)) == resources


@pytest.mark.parametrize(
    ("make", "says"),
    [
        (lambda: Resources(cpu=-1), "cpu must be at least 0, but is -1"),
        (lambda: Resources(extra_gpu=math.nan), "extra_gpu must be a finite number"),
        (lambda: Resources(memory=math.inf), "memory must be a finite number"),
        (lambda: Resources(cpu="2"), "cpu must be a number, but is '2'"),
        (lambda: Resources(gpu=True), "gpu must be a number, but is True"),
        (lambda: Resources(gpu=1.5), "1.5 GPU cannot be booked"),
        (lambda: Resources(cpu=0), "Bundle 0 asks for nothing"),
        (lambda: Resources(custom_resources={"a": -1}), "a must be at least 0"),
        (lambda: Resources(custom_resources={"gpu": 1}), "built in and has its own argument"),
        (lambda: Resources(custom_resources=["a"]), "must map resource names to amounts"),
        (lambda: Resources(custom_resources={"node:1.2.3.4": 1}), "Ray keeps the resource name"),
        (lambda: Resources.from_json("{cpu: 1}"), "was not given JSON"),
        (lambda: Resources.from_json("[1]"), "needs a JSON object"),
        (lambda: layout_of({"cpu": 1, "CPU": 2}), "names cpu twice"),
        (lambda: layout_of({"a": 1, "custom_resources": {"a": 2}}), "names a twice"),
        (lambda: layout_of({3: 1}), "name must be text"),
        (lambda: layout_of(2), "resources must be a dict, ty.Resources"),
        (lambda: layout_of([CPU]), "ty.Bundles"),
        (lambda: Bundles([]), "at least one bundle"),
        (lambda: Bundles(CPU), "takes a list"),
        (lambda: Bundles([CPU, {}]), "Bundle 1 asks for nothing"),
        (lambda: Bundles([{"cpu": 1, "CPU": 1}]), "bundle 0 names CPU twice"),
        (lambda: Bundles([CPU], "strict-pack"), "Did you mean 'STRICT_PACK'?"),
        (lambda: Bundles([CPU] * 1025), "the limit is 1,024"),
        (lambda: Replicas(0), "n must be at least 1"),
        (lambda: Replicas(2.0), "n must be a whole number"),
        (lambda: Replicas(10**12), "the limit is 1,024"),
        (lambda: Replicas((4, 2)), "maximum of n must be at least 4"),
        (lambda: Replicas((1, 2, 3)), "a number or (min, max)"),
        (lambda: Learners((0, 2)), "minimum of num_learners must be at least 1"),
        (lambda: Learners(2, gpus_per_learner=2.5), "2.5 GPU cannot be booked"),
        (lambda: Learners(2, cpus_per_learner=-1), "cpus_per_learner must be at least 0"),
        (lambda: Learners(num_env_runners=(1, 2)), "num_env_runners must be a whole number"),
        (lambda: Learners((1, 600), num_env_runners=600), "the limit is 1,024"),
        (lambda: Learners(2, colocate="no"), "colocate must be True or False"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_bad_input_is_refused_with_its_cause(make, says):
    with pytest.raises(InvalidRequestError) as caught:
        make()
    assert says in str(caught.value)


def test_gpu_memory_is_a_size_in_every_form_but_a_bare_number_in_a_dict_stays_a_custom_resource():
    ten = Resources(gpu_memory="10GiB")
    assert ten.bundles == [{"CPU": 1, "GPU memory": 10 * 2**30}]
    assert ten == Resources(gpu_memory=10 * 2**30) == Resources.from_json(ten.to_json())
    assert ten == Bundles(ten.bundles) == Bundles([{"CPU": 1, "gpu_memory": "10GiB"}])
    assert layout_of({"GPU_memory": "10 GiB"}) == layout_of(ten)
    assert Replicas(2, gpu_memory="10GiB").bundles == ten.bundles * 2
    custom = Resources(custom_resources={"gpu_memory": 10})
    assert layout_of({"gpu_memory": 10}) == layout_of(custom) == layout_of(Bundles(custom.bundles))


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ({"gpu_memory": 10}, "gpu_memory is 10 bytes"),
        ({"gpu_memory": "lots"}, "gpu_memory must be bytes or a size"),
        ({"gpu_memory": "10GiB", "gpu": 1}, "cannot both be given"),
    ],
)
def test_a_bad_gpu_memory_is_refused(arguments, said):
    with pytest.raises(InvalidRequestError, match=said):
        Resources(**arguments)
