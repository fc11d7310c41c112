"""The program, as `python -m nnetbuild`."""

from nnetbuild.interpreter import forget_current_directory

forget_current_directory()

from nnetbuild.cli.main import run_program  # noqa: E402

run_program()
