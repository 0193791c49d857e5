import os
import re
import subprocess
import sys
from pathlib import Path

from click.testing import CliRunner

import trialyard as ty
from trialyard.cli.main import main


def test_every_public_name_loads_and_is_in_the_manual():
    manual = (Path(__file__).parents[2] / "docs/api.md").read_text()
    for name in ty.__all__:
        assert getattr(ty, name).__name__ == name
        assert re.search(rf"`(ty\.)?{name}\b", manual), name


def test_importing_and_help_load_nothing_heavy():
    source = """
import sys, trialyard as ty
from trialyard.cli.main import main
ty.report, ty.uniform, ty.Resources, ty.load
main(["--help"], standalone_mode=False)
print(sorted({"grpc", "numpy", "optuna", "pydantic", "ray"} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", source], text=True).endswith("\n[]\n")


def test_version_and_completion():
    assert re.fullmatch(r"trialyard \d+\.\d+\.\d+\n", CliRunner().invoke(main, ["--version"]).output)
    env = {"_TRIALYARD_COMPLETE": "bash_complete", "COMP_WORDS": "trialyard sta", "COMP_CWORD": "1"}
    shown = subprocess.check_output([sys.executable, "-m", "trialyard"], env=os.environ | env, text=True)
    assert shown.split() == ["plain,start", "plain,status"]
