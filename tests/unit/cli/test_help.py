"""What must hold of every command, also of those that are added later."""

import inspect
import json
import re
import shlex
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import click
import pytest
from click.testing import CliRunner

from trialyard.cli.flags import JOB_HELP
from trialyard.cli.group import summary_of
from trialyard.cli.main import main
from trialyard.model.options import Options

MANUAL = (Path(__file__).parents[3] / "docs/commands.md").read_text()

PROMISED = {
    "cancel": "JOB --address --trial",
    "delete": "JOB",
    "drain": "NODE --address --undo",
    "exec": "COMMAND --cpu --gpu --memory --resources -cfg",
    "jobs": "--all --json",
    "login": "ADDRESS",
    "logs": "JOB --address --follow -f --trial",
    "options": "",
    "pause": "JOB",
    "pull": "JOB TARGET",
    "release list": "FILES --name --group --team --frequency",
    "release run": "FILE NAMES --smoke-test --address --output",
    "release validate": "FILES --json",
    "reload": "--config",
    "results": "PATH --csv --json --html --tensorboard",
    "resume": "PATH --address --retry-failed --add-samples",
    "run": "FILE --address -cfg --cfg --dry-run --detach",
    "simulate": "--nodes --pods --policy --seed --json --workload --traces --batch",
    "start": "--head --address --port --ray-port --dashboard-port --dashboard-host --config --num-cpus "
    "--num-gpus --memory --resources --labels --node-name --node-ip-address --object-store-memory "
    "--temp-dir --block --tls",
    "status": "--address --json --watch",
    "stop": "--node-name",
    "submit": "FILE ARGUMENTS -cfg --name --tune",
    "tune": "SCRIPT ARGUMENTS -cfg --adaptive",
    "update": "JOB -cfg --max-concurrent-trials --add-samples",
    "usage": "--by --since --json --csv",
    "user add": "NAME --admin",
    "user list": "--json",
    "user remove": "NAME",
    "wait": "JOB",
    "why": "JOB --address",
}
"""Users' scripts have these. One that gets a better name must stay, as an alias."""


def commands_in(group, prefix=""):
    for name, command in group.commands.items():
        yield prefix + name, command
        if isinstance(command, click.Group):
            yield from commands_in(command, f"{prefix}{name} ")


COMMANDS = dict(commands_in(main))
every_command = pytest.mark.parametrize("name", COMMANDS)


def flags_of(command):
    return [each for each in command.params if isinstance(each, click.Option)]


def help_of(name, width=78):
    """Click leaves two columns of a terminal free, so 78 is for one of 80."""
    shown = CliRunner().invoke(main, [*name.split(), "--help"], terminal_width=width)
    assert shown.exit_code == 0
    return shown.output


def test_each_command_is_listed_once_under_those_who_use_it():
    sections = re.findall(r"(?m)^For (.*):\n((?:  .*\n)+)", help_of(""))
    listed = [(line.split()[0], heading) for heading, lines in sections for line in lines.splitlines()]

    assert sorted(name for name, _ in listed) == sorted(main.commands)
    assert "researchers" in dict(listed)["submit"] and "Tune" in dict(listed)["tune"]
    assert dict(listed)["start"] == "admins"


@every_command
def test_the_summary_is_a_whole_sentence_on_one_line_of_its_list(name):
    parent, _, own = name.rpartition(" ")
    summary = inspect.cleandoc(COMMANDS[name].help).split("\n\n")[0]

    assert re.fullmatch(r"[A-Z][^.\n]*\.", summary)
    assert re.search(rf"(?m)^  {own} +{re.escape(summary)}$", help_of(parent))


def test_a_narrow_terminal_wraps_the_summaries_and_cuts_none():
    words = " ".join(help_of("", width=50).split())
    assert all(summary_of(command) in words for command in main.commands.values())


@every_command
def test_the_help_has_an_example_whose_flags_exist_and_explains_every_flag(name):
    examples = re.search(r"Examples?:\n((?: +trialyard .*\n)+)", help_of(name))[1]
    known = {spelling for flag in flags_of(COMMANDS[name]) for spelling in flag.opts}

    assert f"trialyard {name}" in examples
    assert all(flag.help for flag in flags_of(COMMANDS[name]))
    # A group's examples are those of its commands, and a script gets the flags that we do not know.
    if not isinstance(COMMANDS[name], click.Group) and name not in ("submit", "tune"):
        words = shlex.split(re.sub(r"(?m) -- .*", "", examples))
        assert {word for word in words if word.startswith("-")} <= known


def test_a_flag_has_the_same_spellings_type_and_help_in_every_command():
    forms = defaultdict(dict)
    for name, command in COMMANDS.items():
        for flag in flags_of(command):
            meaning = flag.help.partition("  [default: ")[0]
            for spelling in flag.opts:
                forms[spelling][name] = flag.opts, flag.type, flag.metavar, flag.multiple, meaning
    del forms["--name"]["release list"]  # It picks tests, and was released before jobs had this flag.

    for spelling, by_command in forms.items():
        first, *others = [(opts, kind.to_info_dict(), *rest) for opts, kind, *rest in by_command.values()]
        assert all(each == first for each in others), (spelling, by_command)


@every_command
def test_a_command_that_takes_a_job_takes_it_first_and_says_how_jobs_are_named(name):
    command = COMMANDS[name]
    arguments = [each.human_readable_name for each in command.params if isinstance(each, click.Argument)]

    assert not any("job" in spelling for flag in flags_of(command) for spelling in flag.opts)
    if any("JOB" in each for each in arguments):
        assert arguments[0] in ("JOB", "PATH|JOB")
        assert JOB_HELP in " ".join(help_of(name, width=1000).split())
        assert any("--address" in flag.opts for flag in flags_of(command))


@pytest.mark.parametrize("name", PROMISED)
def test_promised_spellings_still_exist(name):
    params = COMMANDS[name].params
    arguments = [each.name.upper() for each in params if isinstance(each, click.Argument)]
    promised = PROMISED[name].split()

    assert arguments == [each for each in promised if not each.startswith("-")]
    assert {each for each in promised if each.startswith("-")} <= {s for each in params for s in each.opts}


def test_the_manual_has_the_same_sections_and_says_where_each_shared_flag_applies():
    rows = [[cell.strip() for cell in line.split(" | ")] for line in MANUAL.lower().splitlines()]
    for heading, commands in main.sections.items():
        (row,) = [row for row in rows if row[0] == f"| {heading.lower().removeprefix('for ')}"]
        assert re.findall(r"`(\w+)`", row[1]) == [each.name for each in commands]

    takers = defaultdict(set)
    for name, command in COMMANDS.items():
        for flag in flags_of(command):
            takers[flag.opts[-1] if flag.opts[0] == "-cfg" else flag.opts[0]].add(name)
    takers["--name"].remove("release list")
    for spelling, names in takers.items():
        if len(names) > 1 and spelling != "--address":
            (row,) = [row for row in rows if len(row) == 3 and re.search(rf"`{spelling}[ `]", row[0])]
            assert set(re.findall(r"`([\w ]+)`", row[2])) == names, spelling


def test_no_help_imports_more_than_click_and_the_commands():
    source = f"""
import sys
before = set(sys.modules)
from trialyard.cli.main import main
for name in {["", *COMMANDS]}:
    main([*name.split(), "--help"], standalone_mode=False)
new = [each for each in sys.modules.keys() - before if each.split(".")[0] not in sys.stdlib_module_names]
print(sorted(each for each in new if not each.startswith(("click", "trialyard.cli"))))
"""
    loaded = subprocess.check_output([sys.executable, "-c", source], text=True).splitlines()[-1]
    assert loaded == "['trialyard', 'trialyard.model', 'trialyard.model.errors']"


def test_options_prints_each_default_as_json():
    listed = json.loads(CliRunner().invoke(main, ["options", "--json"]).output)
    assert {each["name"]: each["default"] for each in listed} == Options().as_dict()


@pytest.mark.parametrize("command", [["run", __file__], ["submit", __file__], ["exec"]])
def test_an_empty_name_is_refused_alike_before_any_cluster_is_asked(command):
    shown = CliRunner().invoke(main, [*command, "--name", ""])
    assert shown.exit_code == 2 and shown.stderr.startswith("Error: --name")
