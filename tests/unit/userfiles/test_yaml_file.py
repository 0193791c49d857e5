from pathlib import Path
from typing import Any, Literal

import pytest
from pydantic import BaseModel, Field, field_validator, model_validator

from trialyard.model.errors import InvalidRequestError
from trialyard.userfiles import yaml_tree
from trialyard.userfiles.yaml_file import load_model


class Queue(BaseModel, extra="forbid"):
    weight: float = Field(1, gt=0)
    limit: dict[str, float] = {}
    guarantee: dict[str, float] = {}

    @field_validator("limit")
    @classmethod
    def no_negative_amounts(cls, limit):
        if any(amount < 0 for amount in limit.values()):
            raise InvalidRequestError("amounts cannot be negative.")
        return limit

    @model_validator(mode="after")
    def guarantee_within_limit(self):
        if any(amount > self.limit.get(name, amount) for name, amount in self.guarantee.items()):
            raise InvalidRequestError("the guarantee is above the limit.")
        return self


class Config(BaseModel, extra="forbid"):
    name: str = "unnamed"
    mode: Literal["min", "max"] = "min"
    replicas: int | tuple[int, int] = 1
    queues: dict[str, Queue | None] = {}
    free: Any = None

    @field_validator("name")
    @classmethod
    def no_slash(cls, name):
        if "/" in name:
            raise ValueError("a name cannot hold '/'.")
        return name


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def load(content, model=Config):
        Path("f.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_model(Path("f.yaml"), model)

    return load


@pytest.fixture
def refusal(load):
    def refusal(content, model=Config):
        with pytest.raises(InvalidRequestError) as caught:
            load(content, model)
        return str(caught.value)

    return refusal


CLEAN = "name: größe\nfree: |\n  one\n  two\nqueues:\n  a: {weight: 2}\n"


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        f"# comment\n---\n{CLEAN}---\n",
        CLEAN.replace("2", '"2"'),
    ],
    ids=["crlf", "bom", "utf-16", "document-markers", "quoted-number"],
)
def test_the_way_a_file_was_saved_changes_nothing(load, saved):
    assert load(saved) == Config(name="größe", free="one\ntwo\n", queues={"a": Queue(weight=2)})


@pytest.mark.parametrize(
    ("typed", "value"),
    [
        ("1e-4", 0.0001),
        ("-.5", -0.5),
        ("010", 10),
        ("1_000", 1000),
        ("0x1f", 31),
        ("1:30", "1:30"),
        ("2024-02-30", "2024-02-30"),
        ("'1e-4'", "1e-4"),
        ("!!str 3", "3"),
        ("!!float 3", 3.0),
        ("yes", True),
        ("~", None),
        ("{0: 1}", {0: 1}),
    ],
)
def test_scalars_mean_what_they_look_like(load, typed, value):
    loaded = load(f"free: {typed}").free
    assert (loaded, type(loaded)) == (value, type(value))


def test_an_empty_file_gives_the_defaults(load):
    assert load("# nothing yet\n") == Config()


def test_own_keys_beat_merged_ones_and_earlier_merges_beat_later_ones(load):
    loaded = load("free:\n- &a {x: 1, y: 1}\n- &b {y: 2, z: 2}\n- {x: 3, <<: [*a, *b]}\n")
    assert loaded.free[2] == {"x": 3, "y": 1, "z": 2}


def test_every_key_and_item_knows_its_line():
    root = yaml_tree.parse(b"# top\r\na:\r\n  - x\r\n  - b:\r\n      1\r\n", Path("f")).root
    assert [root.line_of(*path) for path in [("a",), ("a", 0), ("a", 1, "b"), ("a", 1, "no")]] == [2, 3, 4, 4]


def test_every_mistake_is_reported_with_its_line(refusal):
    text = """\
name: a/b
mode: least
replicas: [1, many]
queues:
  limit:
    wieght: 2
  b:
    weight: 0
    limit: {GPU: -1}
  c:
    limit: {GPU: 1}
    guarantee: {GPU: 2}
colour: red
"""
    assert refusal(text).splitlines() == [
        "f.yaml:1: name: a name cannot hold '/'.",
        "f.yaml:2: mode: should be 'min' or 'max', but it is 'least'.",
        "f.yaml:3: replicas[1]: expected a whole number, but it is 'many'.",
        "f.yaml:6: queues.limit: unknown key 'wieght'. Did you mean 'weight'?",
        "f.yaml:8: queues.b.weight: should be greater than 0, but it is 0.",
        "f.yaml:9: queues.b.limit: amounts cannot be negative.",
        "f.yaml:10: queues.c: the guarantee is above the limit.",
        "f.yaml:13: unknown key 'colour'. The keys are: name, mode, replicas, queues, free.",
    ]


def test_a_missing_key_is_named(refusal):
    class Job(BaseModel):
        command: str

    assert refusal("", Job) == "f.yaml:1: the key 'command' is missing."


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("name: a\nname: b\n", "f.yaml:2: the key 'name' was already given on line 1."),
        ("name: 12", "f.yaml:1: name: expected text, but it is 12. Put it in quotes."),
        ("replicas: x", "f.yaml:1: replicas: expected a whole number or a list, but it is 'x'."),
        ("- a", "f.yaml:1: expected a mapping, but it is a list."),
        ("queues:\n\ta: {}\n", "f.yaml:2: not valid YAML: a tab indents this line."),
        ("name:\xa0a\nmode: min\n", "f.yaml:1: not valid YAML: this line has a no-break space."),
        ("name: a\nfree: [1\n", "that starts on line 2"),
        ("mode: min\nname: größe\n".encode("cp1252"), "f.yaml:2: this is not UTF-8 text"),
        ("name: a\n---\nname: b\n", "f.yaml:2: a second YAML document"),
        ("free: !!python/name:os.getcwd ''", "f.yaml:1: the tag '!!python/name:os.getcwd' is not supported."),
        ("free: {{x}}", "f.yaml:1: a key cannot be a list or a mapping."),
        ("free: &a [*a]", "f.yaml:1: *a needs an anchor &a that ends before it."),
        ("free: {<<: 1}", "f.yaml:1: '<<' takes a mapping"),
        ("free: " + "9" * 5000, "f.yaml:1: this number has too many digits."),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_broken_file_gets_a_message_that_names_the_cause(refusal, content, expected):
    assert expected in refusal(content)


def chained_anchors(first, link, count):
    return f"a0: &a0 {first}\n" + "".join(
        f"a{n}: &a{n} {link.replace('*', f'*a{n - 1}')}\n" for n in range(1, count)
    )


@pytest.mark.parametrize(
    ("content", "limit"),
    [
        ("#" * (yaml_tree.MAX_BYTES + 1), "limit of 2 MiB"),
        ("[" * 1_000_000, "limit of 50 levels"),
        (chained_anchors("x", "[*]", 2000), "limit of 50 levels"),
        (chained_anchors("x", "[*, *, *, *, *, *, *, *]", 30), "limit of 200,000 values"),
        (chained_anchors("x" * 1_000_000, "[*, *]", 10), "10,000,000 characters"),
        ("".join(f"k{n}: 1\n" for n in range(250)), "50 more mistakes are past the limit of 200"),
    ],
    ids=["size", "nesting", "nesting-by-alias", "alias-bomb", "long-text-by-alias", "mistakes"],
)
def test_a_file_past_a_limit_is_refused_with_the_limit(refusal, content, limit):
    assert limit in refusal(content)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(InvalidRequestError, match=r"gone\.yaml: cannot read the file: No such file"):
        load_model(tmp_path / "gone.yaml", Config)
