import json
from pathlib import Path
from random import Random

import pytest
from click.testing import CliRunner

from support.core import node, request
from trialyard.cli.simulate import simulate
from trialyard.model.errors import InvalidRequestError
from trialyard.model.quantities import STEP, plain
from trialyard.scheduler.policy import BestFit, default_policy
from trialyard.simulator.fill import arrivals, fill
from trialyard.simulator.trace import read_nodes, read_pods

TRACE = Path(__file__).parents[4] / "shared" / "data" / "alibaba-gpu-2023"
NODES = "sn,cpu_milli,memory_mib,gpu,model\na,8000,1024,2,T4\nb,8000,1024,2,V100\n"
HEADER = "name,cpu_milli,memory_mib,num_gpu,gpu_milli,gpu_spec\n"


@pytest.fixture
def saved(tmp_path):
    def save(text, name="pods.csv"):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return tmp_path / name

    return save


@pytest.mark.parametrize("listed", [1, 100])
def test_a_list_is_topped_up_or_cut_to_just_within_130_percent(listed):
    assert len(arrivals([request({"gpu": 0.5})] * listed, 10 * STEP, Random(0))) == 26


@pytest.mark.parametrize(("gpu", "percent"), [(0.5, 100), (0.6, 60), (2, 2 / 3 * 100)])
def test_a_pod_that_fits_nowhere_is_dropped_and_no_fraction_spans_devices(gpu, percent):
    nodes = [node(name, cpu=64, gpu=3) for name in "ab"]
    found = fill(nodes, [request({"gpu": gpu})], default_policy(), seed=0)
    assert found.gpu_allocation_percent == pytest.approx(percent)
    assert found.placed < found.offered


def test_the_command_keeps_pods_to_the_models_that_they_allow(saved):
    files = ["--nodes", saved(NODES, "nodes.csv"), "--pods", saved(HEADER + "p,1000,1,1,1000,t4|A10\n")]
    done = CliRunner().invoke(simulate, [*map(str, files), "--json"])
    figures = json.loads(done.stdout)
    assert figures["gpu_allocation_percent"] == 50 and figures["placements_per_second"] > 0
    assert "no node has: A10" in done.stderr


@pytest.mark.parametrize(
    "text",
    [
        HEADER + "p,1500,2,1,250,\n",
        "\ufeff" + (HEADER + "p,1500,2,1,250,\n,,,,,\n").replace(",", ";").replace("\n", "\r\n"),
        '\nGPU milli, Num-GPU, CPU_MILLI, memory_mib\n"250", 1.0, 1.5E+03, 2\n',
        'Pods of the "east cluster; March\nExported: today,,,,,\n\n' + HEADER + "p,1500,2,1,250,\n",
        "sep=;\r\n" + (HEADER + "p,1500,2,1,250,\n").replace(",", ";"),
        "sep=|\n" + (HEADER + "p,1500,2,1,250,\n").replace(",", "|"),
    ],
)
def test_a_pod_list_reads_the_same_however_it_was_saved(saved, text):
    (pod,) = read_pods(saved(text))
    assert plain(pod.bundles[0]) == {"CPU": 1.5, "GPU": 0.25, "memory": 2 * 2**20}


@pytest.mark.parametrize(
    ("text", "says"),
    [
        (HEADER, "no rows"),
        (HEADER.replace("cpu_milli", "cpu_mili"), "line 1: .*'cpu_mili' meant to be cpu_milli"),
        (HEADER + "p,1,1,0,0,\nq,12.000,1,0,0,\n", "line 3: cpu_milli is '12.000'"),
        (HEADER + "p,1,1,2,500,\n", "line 2: .*fraction of one device"),
        (HEADER + "p,1,1,1,0,\n", "line 2: num_gpu is 1 and gpu_milli is 0"),
        (HEADER + "p,12,000,1,1,1000,T4\n", "line 2: it has 7 values"),
        (HEADER + "p\n", "line 2: it has 1 value, but"),
        ("Pods\n\n" + HEADER + "p,x,1,0,0,\n", "line 4: cpu_milli is 'x'"),
        ("sep=,\n" + HEADER.replace("cpu_milli", "cpu_mili"), "line 2: .*'cpu_mili' meant to be"),
        ("", "line 1: the header lacks"),
        (HEADER.encode("utf-16"), "line 1: this is not UTF-8"),
        (HEADER.encode() + b"\xe9,1,1,0,0,\n", "line 2: this is not UTF-8"),
    ],
)
def test_a_bad_pod_list_is_refused_with_its_line(saved, text, says):
    with pytest.raises(InvalidRequestError, match=says):
        read_pods(saved(text))


@pytest.mark.parametrize(("name", "says"), [("a", "listed twice"), ("Total", "a sum of the others")])
def test_a_row_that_would_count_a_node_twice_is_refused(saved, name, says):
    with pytest.raises(InvalidRequestError, match=f"line 4: .*{says}"):
        read_nodes(saved(f"{NODES}{name},16000,2048,4,\n"))


@pytest.mark.parametrize(
    ("gpus", "wanted", "says"), [(0, 1, "No node has"), (1, 0, "No pod asks"), (256, 0.0001, "too many")]
)
def test_a_trace_that_could_not_be_filled_is_refused(gpus, wanted, says):
    with pytest.raises(InvalidRequestError, match=says):
        fill([node("a", gpu=gpus)], [request({"gpu": wanted})], BestFit(), seed=0)


@pytest.mark.slow
@pytest.mark.skipif(not TRACE.is_dir(), reason="Alibaba's trace is not in ../shared/data")
def test_best_fit_gives_its_published_figure_and_the_default_policy_beats_the_papers():
    nodes = read_nodes(TRACE / "openb_node_list_gpu_node.csv")
    pods = read_pods(TRACE / "openb_pod_list_default.csv")
    assert fill(nodes, pods, BestFit(), seed=0).gpu_allocation_percent == pytest.approx(93.1, abs=0.3)
    assert fill(nodes, pods, default_policy(), seed=0).gpu_allocation_percent > 95.39
