import subprocess
import sys

import pytest
from typer.testing import CliRunner

from ehrbert import COMMANDS
from ehrbert.cli import build_app


def test_help_imports_nothing_heavy():
    script = "import sys, ehrbert.cli; ehrbert.cli.build_app(); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert "ehrbert.cli.train" in modules
    assert not {"torch", "transformers", "pandas", "numpy"} & set(modules)


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_shows_an_example(command):
    assert f"Example: ehrbert {command} " in CliRunner().invoke(build_app(), [command, "--help"]).output
