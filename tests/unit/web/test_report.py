import math
from html.parser import HTMLParser

import pytest
from click.testing import CliRunner

import trialyard as ty
from support.browser import HOSTILE, chromium, complaints, texts
from support.stored import stored
from trialyard.cli.experiments import results
from trialyard.model.errors import InvalidRequestError
from trialyard.web import report


def losses(*values, name="loss"):
    return [{name: value} for value in values]


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.rows, self.captions, self.text = [], [], [], ""
        self._cell = None
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))
        if tag == "tr":
            self.rows.append([])
        elif tag in ("td", "th", "figcaption"):
            self._cell = self.captions if tag == "figcaption" else self.rows[-1]
            self._cell.append("")

    def handle_endtag(self, tag):
        self._cell = None

    def handle_data(self, data):
        self.text += data
        if self._cell:
            self._cell[-1] += data

    def all(self, wanted):
        return [attributes for tag, attributes in self.tags if tag == wanted]

    def column(self, name):
        return [row[self.rows[0].index(name)] for row in self.rows[1:]]


def write_page(path, file=None):
    file = file or path.parent / "page.html"
    done = CliRunner().invoke(results, [str(path), "--html", str(file)], catch_exceptions=False)
    assert (done.exit_code, done.stdout) == (0, "")
    return file


def page_of(path):
    return Page(write_page(path).read_text())


THREE = [
    ({"lr": 0.1, "net": {"depth": 10}, "epochs": 2}, losses(9, 5)),
    ({"lr": 0.01, "net": {"depth": 9}, "epochs": 2}, losses(8, 1)),
    ({"lr": 1e-05, "net": {"depth": 100}, "epochs": 2}, losses(7, 0), "Traceback\nValueError: boom"),
]


def test_the_page_has_curves_a_plot_for_each_parameter_that_varies_and_the_best_trial_first(tmp_path):
    path = stored(tmp_path, THREE)
    page = page_of(path)
    assert page.captions == ["loss", "loss by lr", "loss by net/depth"]
    assert (len(page.all("polyline")), len(page.all("circle"))) == (3, 4)
    assert page.column("loss") == ["1", "5", "0"]
    assert f"Best trial: {ty.load(path).best.id}" in page.text
    assert "ValueError: boom" in page.text


def test_higher_values_are_drawn_higher_and_mode_max_ranks_them_first(tmp_path):
    page = page_of(stored(tmp_path, [({"x": 1}, losses(1)), ({"x": 2}, losses(3))], mode="max"))
    worst, best = page.all("circle")
    assert float(best["cy"]) < float(worst["cy"]) and float(best["cx"]) > float(worst["cx"])
    assert page.column("loss") == ["3", "1"]
    assert not page.all("polyline")


def test_the_page_loads_nothing(tmp_path):
    page = page_of(stored(tmp_path, THREE))
    assert [each[key] for _, each in page.tags for key in ("src", "href") if key in each] == ["data:,"]


def hostile(folder):
    trials = [
        ({HOSTILE: HOSTILE, "</script>": n}, [{HOSTILE: 1, "note": HOSTILE}, {HOSTILE: n, "note": "\ud800"}])
        for n in range(2)
    ]
    return stored(folder, [*trials, ({}, [], HOSTILE)], name=HOSTILE, metric=HOSTILE)


def test_text_that_looks_like_markup_stays_text_in_the_page_and_in_a_notebook(tmp_path):
    path = hostile(tmp_path)
    for page, scripts in [(page_of(path), 1), (Page(ty.load(path)._repr_html_()), 0)]:
        assert HOSTILE in page.text
        assert (len(page.all("script")), page.all("img")) == (scripts, [])


def test_values_that_cannot_be_drawn_are_left_out_of_plots_but_not_of_the_table(tmp_path):
    trials = [
        ({"x": 1}, losses(2, math.nan, 1)),
        ({"x": None}, losses(math.inf)),
        ({"x": [1, 2]}, losses("high", None)),
        ({"x": math.nan}, [{"loss": 3, "big": 10**400}]),
        ({"y": 1}, []),
    ]
    page = page_of(stored(tmp_path, trials))
    assert page.column("loss") == ["1", "3", "inf", "None", ""]
    assert [len(each["points"].split()) for each in page.all("polyline")] == [2]


@pytest.mark.parametrize(
    ("trials", "metric", "words"),
    [
        ([], "loss", "no trials"),
        (THREE, "lsos", "No trial has a score for lsos"),
        (THREE, None, "loss by lr"),
    ],
)
def test_a_sweep_with_no_best_trial_still_gets_a_page(tmp_path, trials, metric, words):
    page = page_of(stored(tmp_path, trials, metric=metric))
    assert words in page.text and "Best trial" not in page.text


def test_a_large_sweep_is_thinned_and_the_page_says_so(tmp_path, monkeypatch):
    for name, most in {"TABLE_ROWS": 10, "CURVES": 4, "CURVE_POINTS": 5, "DOTS": 12}.items():
        monkeypatch.setattr(report, name, most)
    path = stored(tmp_path, [({"x": n}, losses(*range(n + 50, n, -1))) for n in range(30)])
    page = page_of(path)
    assert page.column("loss") == [str(n) for n in range(1, 11)]
    assert [len(each["points"].split()) for each in page.all("polyline")] == [5] * 4
    assert len(page.all("circle")) == 12
    assert "20 more are left out" in page.text and "the first 4 trials" in page.text
    table = Page(ty.load(path)._repr_html_())
    assert len(table.rows) == 1 + report.NOTEBOOK_ROWS and "and 10 more" in table.text


def test_a_file_that_cannot_be_written_or_belongs_to_the_experiment_is_refused(tmp_path):
    path = stored(tmp_path, THREE)
    with pytest.raises(InvalidRequestError, match="cannot be written: No such file"):
        write_page(path, tmp_path / "missing" / "page.html")
    with pytest.raises(InvalidRequestError, match="is a part of the experiment"):
        write_page(path, next(path.glob("*.db")))
    for _ in range(2):
        write_page(path, path / "page.html")
    assert len(ty.load(path)) == 3


@pytest.mark.slow
def test_in_a_browser_the_table_sorts_and_markup_stays_text(tmp_path):
    for name in ("plain", "hostile"):
        (tmp_path / name).mkdir()
    with chromium() as browser:
        browser.get(write_page(stored(tmp_path / "plain", [*THREE, ({}, [])])).as_uri())
        for column, expected in [
            (5, ["9", "10", "100", ""]),
            (5, ["100", "10", "9", ""]),
            (4, ["1e-05", "0.01", "0.1", ""]),
        ]:
            browser.find_element("css selector", f"th:nth-child({column}) button").click()
            assert texts(browser, f"td:nth-child({column})") == expected

        browser.get(write_page(hostile(tmp_path / "hostile")).as_uri())
        assert texts(browser, "h1") == [HOSTILE]
        assert browser.title == f"{HOSTILE} · trialyard"
        assert not texts(browser, "img") and not complaints(browser)
