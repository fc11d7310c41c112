"""The arguments of the commands that manage jobs."""

from pathlib import Path

from nnetbuild.cli.arguments import Parser
from nnetbuild.cli.commands.recipes import recipe_options
from nnetbuild.cli.commands.registry import command
from nnetbuild.jobs.settings import ClusterSettings

_JOB_HELP = "The name that submit printed, or the job's folder"


@command("submit", "recipes", "Check a recipe, and run it in the background or on a cluster")
def _declare_submit(parser: Parser) -> None:
    parser.add_argument("recipe", type=Path, metavar="RECIPE.yaml")
    recipe_options(parser)
    parser.option("name", str, "Default: the work directory's name, with a number", metavar="JOB")
    parser.option("wait", bool, "Show the logs on stderr, and exit with the job's code", False)
    parser.option("dry-run", bool, "Print the manifests for Kubernetes, and send nothing", False)
    parser.settings("cluster", ClusterSettings)


@command("status", "jobs", "Say how a job is doing, or list them all")
def _declare_status(parser: Parser) -> None:
    parser.add_argument("job", nargs="?", metavar="JOB", help=_JOB_HELP)
    parser.option("json", bool, "Print JSON", False)


@command("logs", "jobs", "Show what each worker of a job has written")
def _declare_logs(parser: Parser) -> None:
    parser.add_argument("job", metavar="JOB", help=_JOB_HELP)
    parser.add_argument("-n", "--lines", type=int, metavar="N", help="The last N lines of each")
    parser.option("follow", bool, "Go on until the job ends, and exit with its code", False)
    parser.add_argument("-f", dest="follow", action="store_true", help="The same as --follow")


@command("cancel", "jobs", "Stop a job, after its workers have written a checkpoint")
def _declare_cancel(parser: Parser) -> None:
    parser.add_argument("job", metavar="JOB", help=_JOB_HELP)
