"""The `report` command."""

from argparse import Namespace

from nnetbuild.report.page import REPORT_FILE, write_report


def run_report(arguments: Namespace) -> None:
    """Write the page about a work directory, and print its path."""
    path = arguments.out or arguments.work / REPORT_FILE
    write_report(arguments.work, path)
    print(path)
