"""The stored report. It runs the scripts of a job's page, so this is where plots and tables are tested."""

import ast
import json
import math
from random import Random

import pytest
from click.testing import CliRunner
from selenium.webdriver import ActionChains, Keys

import trialyard as ty
from support.browser import HOSTILE, chart, click, cut_off, element, emulate, shows, texts
from support.cluster import wait_until
from support.stored import stored
from trialyard.cli.experiments import results
from trialyard.model.errors import InvalidRequestError
from trialyard.summary import report, sweep

slow = pytest.mark.slow


def losses(*values, name="loss"):
    return [{name: value} for value in values]


def write_page(path, file=None):
    file = file or path.parent / "page.html"
    done = CliRunner().invoke(results, [str(path), "--html", str(file)], catch_exceptions=False)
    assert (done.exit_code, done.stdout) == (0, "")
    return file


@pytest.fixture
def show(browser, tmp_path):
    def open_report(trials, **settings):
        browser.get(write_page(stored(tmp_path, trials, **settings)).as_uri())
        wait_until(lambda: texts(browser, "#parameters-note") != [""], "the report to be drawn")

    return open_report


def column(browser, name):
    return texts(browser, f"#trials td:nth-child({texts(browser, '#trials th').index(name) + 1})")


def search(browser, words):
    field = element(browser, "#search")
    field.send_keys(Keys.CONTROL, "a")
    field.send_keys(words)


def traceback(line, exception):
    frame = f'  File "/lab/train.py", line {line}, in train\n    step()\n'
    return f"Traceback (most recent call last):\n{frame}{exception}"


THREE = [
    ({"lr": 0.1, "net": {"depth": 10}, "epochs": 2}, losses(9, 5)),
    ({"lr": 0.01, "net": {"depth": 9}, "epochs": 2}, losses(8, 1)),
    ({"lr": 1e-05, "net": {"depth": 100}, "epochs": 2}, losses(7, 0), traceback(3, "ValueError: boom")),
]


def test_a_file_that_cannot_be_written_or_belongs_to_the_experiment_is_refused(tmp_path):
    path = stored(tmp_path, THREE)
    with pytest.raises(InvalidRequestError, match="cannot be written: No such file"):
        write_page(path, tmp_path / "missing" / "page.html")
    with pytest.raises(InvalidRequestError, match="is a part of the experiment"):
        write_page(path, next(path.glob("*.db")))
    for _ in range(2):
        write_page(path, path / "page.html")
    assert len(ty.load(path)) == 3


@slow
def test_it_has_curves_a_plot_for_each_parameter_that_varies_and_the_best_trial_first(browser, show):
    show(THREE)
    shows(browser, "#best h2", "Best trial: trial-00001")
    assert texts(browser, "figcaption") == ["loss", "loss by lr", "loss by net/depth"]
    assert [[point[1] for point in each["data"]] for each in chart(browser, "loss")["series"]] == [
        [8, 1],
        [9, 5],
        [7, 0],
    ]
    assert column(browser, "loss") == ["1", "5", "0"]
    assert "1 parameter that all trials share" in texts(browser, "#table-note")[0]
    assert browser.execute_script("return performance.getEntriesByType('resource')") == []


@slow
def test_the_best_config_is_whole_exact_and_copied_with_a_click(browser, show):
    config = {f"parameter_{n}": n / 7 for n in range(30)}
    config |= {"path": "/data/" + "x" * 300, "shape": (3, 4), "seed": 2**63 + 1, "clip": math.inf}
    show([(config, losses(1 / 3)), (config | {"seed": 0}, losses(2))])
    assert eval(shows(browser, "#best-config")[0]) == config
    assert texts(browser, ".score b") == [str(1 / 3)]
    click(browser, "#best button", "JSON")
    assert json.loads(shows(browser, "#best-config", '"seed"')[0]) == config | {"shape": [3, 4]}
    click(browser, "#best button", "Copy")
    element(browser, "#search").send_keys(Keys.CONTROL, "v")
    assert json.loads(texts(browser, "#search", "value")[0]) == config | {"shape": [3, 4]}


@slow
def test_every_metric_has_its_curve_however_seldom_it_is_reported(browser, show):
    def reports():
        for step in range(1, 1001):
            rare = {"accuracy": step / 1000} if step % 100 == 7 else {}
            yield {"loss": 50 if step == 333 else 1 / step, **rare, **({"warmup": step} if step < 4 else {})}

    show([({}, [each | {f"m{n}": n for n in range(8)} for each in reports()])])
    assert len(shows(browser, "#curve-plots figcaption")) == 11
    assert [point[0] for point in chart(browser, "accuracy")["series"][0]["data"]] == list(
        range(7, 1000, 100)
    )
    assert len(chart(browser, "warmup")["series"][0]["data"]) == 3
    loss = chart(browser, "loss")
    assert [333, 50, 50] in loss["series"][0]["data"] and "of 1,000 points are drawn" in loss["note"]


@slow
def test_thirty_failures_in_three_ways_are_three_whole_groups_with_their_trials(browser, show):
    long = "a long explanation " * 400
    ways = [
        lambda n: traceback(7, f"ValueError: loss is {n * 1.5} at step {n}\n{long}the end"),
        lambda n: traceback(7, "ValueError: the batch is empty"),
        lambda n: f"The trial's process was killed by SIGKILL. Its peak was {n} {'GiB' if n > 9 else 'MiB'}.",
    ]
    show([({"x": n}, [], ways[n % 3](n)) for n in range(30)])
    assert [text[:21] for text in texts(browser, ".error-group summary")] == ["10 trials: ValueError"] * 2 + [
        "10 trials: The trial'"
    ]
    assert texts(browser, ".error-group pre", "textContent")[0] == ways[0](0)
    assert texts(browser, ".error-group:nth-child(2) a") == [f"trial-{n:05d}" for n in range(1, 30, 3)]
    click(browser, ".error-group:nth-child(3) button")
    assert column(browser, "x") == [str(n) for n in range(2, 30, 3)]
    click(browser, "#trials a", "trial-00029")
    shows(browser, "#trial-error", "29 GiB")
    assert ast.literal_eval(texts(browser, "#trial-config")[0]) == {"x": 29}
    browser.back()
    shows(browser, "#pages", "of 10", "innerText")


@slow
def test_a_click_pins_a_trial_through_scrolling_and_in_the_address(browser, show):
    show([({"x": n}, losses(100, n)) for n in range(70)])
    click(browser, "#pages button", "Next")
    click(browser, "#trials tr[data-key='60'] td:nth-child(2)")
    click(browser, "#pages button", "Previous")
    browser.refresh()
    assert shows(browser, "#trials .pinned a") == ["trial-00060"]
    widths = {each["name"]: each["lineStyle"]["width"] for each in chart(browser, "loss")["series"]}
    assert max(widths, key=widths.get) == "trial-00060" and len(widths) == 51

    chart(browser, "loss by x")
    script = """
        const box = document.querySelector("#parameter-plots .chart");
        const [x, y] = echarts.getInstanceByDom(box).convertToPixel("grid", [30, 30]);
        return [box, Math.round(x - box.clientWidth / 2), Math.round(y - box.clientHeight / 2)];
    """
    ActionChains(browser).move_to_element_with_offset(*browser.execute_script(script)).click().perform()
    shows(browser, ".tooltip", "x: 30")
    assert sorted(texts(browser, "#trials .pinned a")) == ["trial-00030", "trial-00060"]


@slow
def test_categories_are_readable_and_ordered_and_axes_fit_the_bulk(browser, show):
    models = [f"/shared/checkpoints/pretrained/language-models/releases/encoder-{n}b" for n in (70, 7, 13)]
    trials = [
        ({"model": models[n % 3], "batch": [128, 16, 1024, 8][n % 4]}, losses(2, 1 + n / 20))
        for n in range(12)
    ]
    show([*trials, ({"model": models[0], "batch": 8}, losses(2, 1e12))])
    assert [
        text for text in chart(browser, "loss by batch")["texts"] if text in ("8", "16", "128", "1024")
    ] == ["8", "16", "128", "1024"]
    labels = "".join(chart(browser, "loss by model")["texts"])
    assert 0 < labels.index("encoder-7b") < labels.index("encoder-13b") < labels.index("encoder-70b")
    for title in ("loss", "loss by batch"):
        drawn = chart(browser, title)
        assert drawn["yAxis"]["max"] < 3 and "1 trial beyond the axis" in drawn["note"]
    click(browser, "input[data-setting=full]")
    assert chart(browser, "loss")["yAxis"]["max"] > 1e12


@slow
def test_a_column_sorts_infinities_as_numbers_lists_by_their_items_and_missing_values_last(browser, show):
    values = [10, math.inf, [0.5, 1], "b10", -math.inf, [0.25, 9], 9, "b9", 2**70, [0.5]]
    show([({"x": value}, losses(1)) for value in values] + [({}, losses(math.nan))])
    click(browser, "#trials th button", "x")
    assert column(browser, "x") == [
        "-inf",
        "9",
        "10",
        str(2**70),
        "inf",
        "[0.25, 9]",
        "[0.5]",
        "[0.5, 1]",
        "b9",
        "b10",
        "",
    ]
    assert column(browser, "loss")[-1] == "nan"
    click(browser, "#trials th button", "x")
    assert column(browser, "x") == [
        "inf",
        str(2**70),
        "10",
        "9",
        "-inf",
        "[0.5, 1]",
        "[0.5]",
        "[0.25, 9]",
        "b10",
        "b9",
        "",
    ]


@slow
def test_the_parameter_that_decides_the_score_is_first_and_a_search_narrows_everything(browser, show):
    chance = Random(0)
    configs = [
        {"noise": chance.random(), "lr": 10 ** chance.uniform(-5, -1), "opt": chance.choice(["adam", "sgd"])}
        for _ in range(200)
    ]
    show([(each, losses(abs(math.log10(each["lr"]) + 3))) for each in configs], mode="max")
    shares = dict(zip(texts(browser, ".importance span"), texts(browser, ".importance small"), strict=True))
    assert next(iter(shares)) == "lr" and int(shares["lr"][:-1]) > 80 and int(shares["noise"][:-2]) < 10
    assert chart(browser, "loss by lr")["xAxis"]["type"] == "log"
    assert column(browser, "loss") == sorted(column(browser, "loss"), key=float, reverse=True)

    search(browser, "lr < 1e-3 ADAM")
    matching = sum(each["lr"] < 1e-3 and each["opt"] == "adam" for each in configs)
    shows(browser, "#pages", f"of {matching}")
    shows(browser, "#parameters-note", f"of {matching} trials")
    assert sum(len(each["data"]) for each in chart(browser, "loss by lr")["series"]) == matching
    search(browser, "rl<1")
    shows(browser, "#filter-note", "There is no column rl")


@slow
def test_what_a_large_sweep_leaves_out_is_said_and_so_are_statuses(browser, show, monkeypatch):
    monkeypatch.setattr(report, "TRIALS_IN_FULL", 60)
    monkeypatch.setattr(sweep, "TRIALS", 2500)
    show([({"x": n}, losses(n + 1, n), *["It broke."] * (n % 100 == 99)) for n in range(3000)])
    assert texts(browser, "#statuses button") == ["2,970 completed", "30 failed"]
    listed = int(texts(browser, "#pages span")[0].rpartition(" ")[2].replace(",", ""))
    assert f"Left out of this page: {3000 - listed:,} trials" in texts(browser, "#filter-note")[0]
    shows(browser, "#curves-note", "Of the 50 trials on this page")
    assert "30 trials that failed or diverged" in texts(browser, "#parameters-note")[0]
    click(browser, "#statuses button", "failed")
    assert set(column(browser, "status")) == {"failed"}
    shows(browser, "#curves-note", "29 trials whose curves are not in this file")
    click(browser, "#trials a", "trial-02999")
    shows(browser, "#notice", "and not that of trial-02999")


@slow
@pytest.mark.parametrize(
    ("trials", "metric", "words"),
    [
        ([], "loss", "no trials"),
        (THREE, "lsos", "No trial has a score for lsos"),
        (THREE, None, "loss by lr"),
    ],
)
def test_a_sweep_with_no_best_trial_still_gets_a_page(browser, show, trials, metric, words):
    show(trials, metric=metric)
    assert "Best trial" not in shows(browser, "main", words, "innerText")[0]


@slow
def test_users_text_stays_text_and_odd_values_break_nothing(browser, show):
    odd = {"constructor": 10**400, "__proto__": [1, {"a": None}], "note": "\ud800"}
    trials = [
        (
            {HOSTILE: HOSTILE * n, "</script>": n, "__proto__": n, (1, 2): None},
            [{HOSTILE: 1} | odd, {HOSTILE: math.nan}, {HOSTILE: n}],
        )
        for n in range(2)
    ]
    show([*trials, ({}, [], HOSTILE)], name=HOSTILE, metric=HOSTILE)
    assert texts(browser, "h1") == [HOSTILE] and column(browser, "__proto__") == ["0", "1", ""]
    assert "2 values not drawn" in chart(browser, HOSTILE)["note"]
    chart(browser, f"{HOSTILE} by {HOSTILE}")
    script = (
        "for (const box of document.querySelectorAll('.chart')) echarts.getInstanceByDom(box)?.dispatchAction"
    )
    browser.execute_script(script + "({ type: 'showTip', seriesIndex: 2, dataIndex: 0 })")
    shows(browser, ".tooltip", HOSTILE)
    click(browser, "#best a")
    shows(browser, "#metrics", "\\ud800")
    assert browser.title == f"{HOSTILE} · trialyard" and not texts(browser, "img")


@slow
def test_it_fits_a_phone_follows_dark_mode_and_needs_no_mouse(browser, show):
    wide = {f"a_parameter_with_a_long_name_{n}" * 2: "a-long-value" * 20 for n in range(6)}
    show(
        [
            ({name: f"{value}{n}" for name, value in wide.items()}, losses(3, n), *["x" * 500] * (n == 2))
            for n in range(3)
        ],
        name="long" * 30,
    )
    light = chart(browser, "loss")["yAxis"]["axisLabel"]["color"]
    emulate(browser, 390, 800, "dark")
    shows(browser, "#best-config")
    assert cut_off(browser, 390) == []
    assert (
        browser.execute_script("return getComputedStyle(document.body).backgroundColor") == "rgb(20, 23, 28)"
    )
    browser.execute_async_script("requestAnimationFrame(() => requestAnimationFrame(arguments[0]))")
    assert chart(browser, "loss")["yAxis"]["axisLabel"]["color"] != light

    def tab_to(label):
        for _ in range(100):
            ActionChains(browser).send_keys(Keys.TAB).perform()
            if label == browser.switch_to.active_element.accessible_name:
                return ActionChains(browser)
        raise AssertionError(f"The keyboard does not reach {label}.")

    tab_to("loss").send_keys(Keys.ENTER, Keys.ENTER).perform()
    assert column(browser, "loss") == ["2", "1", "0"]
    tab_to("Pin trial-00001").send_keys(Keys.SPACE, Keys.TAB, Keys.ENTER).perform()
    shows(browser, "#trial-heading", "trial-00001")
    assert cut_off(browser, 390) == []


@slow
def test_a_parameter_that_makes_trials_fail_has_mattered_and_noise_has_not(browser, show):
    chance = Random(1)
    configs = [
        {"batch": [32, 64, 256][n % 3]} | {f"p{k}": chance.random() for k in range(20)} for n in range(24)
    ]
    show([(each, losses(chance.random()), *["MemoryError"] * (each["batch"] == 256)) for each in configs])
    assert texts(browser, ".importance.clear span") == ["batch: failures"]
    assert all(text.endswith("?") for text in texts(browser, ".importance:not(.clear) small"))
    drawn = chart(browser, "loss by batch")
    assert "256" in drawn["texts"] and len(drawn["series"][2]["data"]) == 8


@slow
def test_a_few_drawn_numbers_get_an_axis_of_numbers_and_several_diverged_trials_flatten_nothing(
    browser, show
):
    good = [({"x": 1.7**n}, losses(*(n + 3 / step for step in range(1, 40)))) for n in range(1, 7)]
    show(good + [({"x": 30 + n}, losses(*(1.8**step for step in range(40)))) for n in range(2)])
    assert texts(browser, ".importance span") == ["x"]
    assert chart(browser, "loss by x")["xAxis"]["max"] > 31
    assert chart(browser, "loss")["yAxis"]["max"] < 15


@slow
def test_the_table_has_metrics_that_the_last_report_lacks_and_any_column_can_be_compared(browser, show):
    def trial(n):
        reports = [{"epoch": 1, "loss": n}, {"epoch": 1, "val": n / 3}, {"test": 1}]
        return {"batch size": n, "seed": 2**63 + n}, reports, *["KeyError: 'lr'"] * (n == 3)

    show([trial(n) for n in range(4)], metric=None)
    assert texts(browser, "figcaption")[:4] == ["loss", "val", "test", "loss by batch size"]
    searches = {"val>0.5": "23", '"batch size" == 1': "1", f"seed={2**63 + 2}": "2", "val=0.33333": "1"}
    for words, expected in (searches | {"keyerror": "3", "trial<2": "01"}).items():
        search(browser, words)
        assert column(browser, "batch size") == list(expected), words
    element(browser, "#against").send_keys("against val")
    browser.refresh()
    shows(browser, "figcaption", "val by batch size")


@slow
def test_the_best_trial_is_within_every_axis_however_far_it_is_from_the_rest(browser, show):
    stuck = [({"x": n}, [{"loss": 2.3, "accuracy": 0.1 + n / 1000}] * 2) for n in range(12)]
    show([*stuck, ({"x": 12}, [{"loss": 0.2, "accuracy": 0.95}] * 2)])
    assert chart(browser, "accuracy")["yAxis"]["max"] > 0.95 and chart(browser, "loss")["yAxis"]["min"] < 0.2
