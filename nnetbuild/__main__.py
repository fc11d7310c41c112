"""The program, as `python -m nnetbuild`."""

from nnetbuild.cli.main import run_program

run_program()
