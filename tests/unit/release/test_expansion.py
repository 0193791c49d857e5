from pathlib import Path
from textwrap import dedent

import pytest

from trialyard.release.expansion import expand
from trialyard.userfiles.yaml_tree import parse


def expanded(text):
    return expand(parse(dedent(text).encode(), Path("t.yaml")).root, Path("t.yaml"))


def plain(text):
    tests, findings = expanded(text)
    assert findings == []
    return [test.node.plain() for test in tests]


def test_defaults_underlie_only_the_later_entries():
    assert plain("""
        - {name: before}
        - {name: DEFAULTS, team: a, run: {timeout: 1, script: x}}
        - {name: after, run: {script: y}}
        - {name: DEFAULTS, group: g}
        - {name: last}
    """) == [
        {"name": "before"},
        {"name": "after", "team": "a", "run": {"timeout": 1, "script": "y"}},
        {"name": "last", "group": "g"},
    ]


def test_variations_replace_the_bare_test_and_do_not_leak_into_each_other():
    assert plain("""
        - name: t
          run: {a: [1, 2], b: 1}
          variations:
            - {__suffix__: aws, run: {a: [3]}}
            - {__suffix__: 3.10}
    """) == [{"name": "t.aws", "run": {"a": [3], "b": 1}}, {"name": "t.3.10", "run": {"a": [1, 2], "b": 1}}]


def test_a_matrix_is_a_cross_product_plus_its_adjustments():
    tests = plain("""
        - name: "t_{{a}}_{{ b }}"
          run: {script: ['{{b}} {{.Other}}']}
          matrix:
            setup: {a: [x, y], b: [3.10, 'c\\1']}
            adjustments: [{with: {a: z, b: 0}}]
    """)
    assert [test["name"] for test in tests] == ["t_x_3.10", r"t_x_c\1", "t_y_3.10", r"t_y_c\1", "t_z_0"]
    assert tests[0] == {"name": "t_x_3.10", "run": {"script": ["3.10 {{.Other}}"]}}


def test_a_matrix_with_empty_axes_gives_only_its_adjustments():
    text = "- {name: '{{a}}', matrix: {setup: {a: []}, adjustments: [{with: {a: z}}]}}"
    assert plain(text) == [{"name": "z"}]


def test_a_matrix_applies_to_each_variation():
    text = "- {name: '{{a}}', matrix: {setup: {a: [x, y]}}, variations: [{__suffix__: p}, {__suffix__: q}]}"
    assert [test["name"] for test in plain(text)] == ["x.p", "y.p", "x.q", "y.q"]


def test_the_smoke_form_is_merged_over_the_test():
    (test,), _ = expanded("- {name: t, run: {script: x, timeout: 9}, smoke_test: {run: {timeout: 1}}}")
    assert test.smoke_form().plain()["run"] == {"script": "x", "timeout": 1}


@pytest.mark.parametrize(
    ("text", "code", "part"),
    [
        ("name: t", "wrong-type", "expected a list of tests"),
        ("", "wrong-type", "the file is empty"),
        ("- just text", "wrong-type", "expected a test"),
        ("- {name: t, variations: [{env: gce}]}", "missing-key", "'__suffix__'"),
        ("- {name: t, variations: []}", "invalid-value", "at least 1 item"),
        ("- {name: t, matrix: {setpu: {}}}", "unknown-key", "Did you mean 'setup'?"),
        ("- {name: t, matrix: {setup: {a: x}}}", "wrong-type", "matrix.setup.a: expected a list"),
        ("- {name: t, matrix: {setup: {a: [[x]]}}}", "invalid-value", "one word or number"),
        ("- {name: t, matrix: {setup: {a: []}}}", "invalid-value", "gives no tests"),
        ("- {name: t, matrix: {setup: {a: []}, adjustments: [{with: {}}]}}", "missing-key", "no value for a"),
    ],
)
def test_what_cannot_be_expanded_is_a_finding(text, code, part):
    tests, (finding,) = expanded(text)
    assert (tests, finding.code) == ([], code)
    assert part in finding.message


def axes(count):
    return "{" + ", ".join(f"v{n}: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9]" for n in range(count)) + "}"


@pytest.mark.parametrize(
    ("text", "limit"),
    [
        (f"- {{name: t, matrix: {{setup: {axes(30)}}}}}", "5,000 tests"),
        (f"- {{name: t, matrix: {{setup: {axes(3)}}}}}\n" * 6, "5,000 tests"),
        (f"- {{name: t, env: {[0] * 1000}, matrix: {{setup: {axes(3)}}}}}", "500,000 values"),
        (f"- {{name: '{'{{a}}' * 50_000}', matrix: {{setup: {{a: [{'x' * 500_000}]}}}}}}", "10,000,000 char"),
    ],
    ids=["one-matrix", "several-matrices", "wide-tests", "long-replacements"],
)
def test_a_runaway_expansion_is_refused_with_the_limit(text, limit):
    tests, (finding,) = expanded(text)
    assert (tests, finding.code) == ([], "too-large")
    assert limit in finding.message
