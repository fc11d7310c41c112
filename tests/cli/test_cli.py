import subprocess
import sys

import pytest

from nnetbuild.cli.commands import COMMANDS
from nnetbuild.cli.main import main
from tests.support.commands import refused


def test_help_does_not_import_torch():
    code = "import sys, nnetbuild.cli.main as m; m.main(['-h']); print('torch' in sys.modules)"
    result = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )
    assert result.stdout.endswith("False\n")


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_has_help(name, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([name, "--help"])
    assert f"usage: nnetbuild {name}" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("inof x", "did you mean 'info'"),
        ("info x --jsno", "did you mean '--json'"),
        ("info", "required"),
        ("info nowhere.config", "nowhere.config: cannot be read"),
        ("info .", "cannot be read"),
        ("copy a b --binary=maybe", "true or false"),
        ("compute a b c --threads 0", "at least 1"),
        ("compute a b c --device gpu", "auto, cpu, cuda"),
    ],
)
def test_usage_mistakes(arguments, message):
    assert message in refused(*arguments.split())
