"""`python -m trialyard`."""

from trialyard.cli.main import main

main(prog_name="trialyard")
