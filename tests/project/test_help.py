import re

import typer

from parity_cli.cli.app import build_app


def test_the_help_lists_every_command_once_under_a_job(parity):
    listing = parity("--help").out.partition("Two commands:\n")[2]
    listed = re.findall(r"^  ([a-z-]+)  ", listing, re.M)

    assert listed[0] == "run"
    assert sorted(listed) == sorted(typer.main.get_command(build_app()).commands)
    assert {"Two logs:", "Two checkpoints:", "Two models:"} <= set(listing.splitlines())
