"""The mean and standard deviation over a window of frames."""

import re
from dataclasses import dataclass

from nnetbuild.config.options import dimension
from nnetbuild.errors import InputError, quoted
from nnetbuild.settings import setting
from nnetbuild.xconfig.builder import LayerBuilder
from nnetbuild.xconfig.options import LayerOptions
from nnetbuild.xconfig.registry import register
from nnetbuild.xconfig.values import Value, rounded

_CONFIG = re.compile(
    r"mean(?P<stddev>\+stddev)?(?P<count>\+count)?"
    r"\((?P<frames>(?:-?[0-9]{1,9}:){3}-?[0-9]{1,9})\)"
)


@dataclass(kw_only=True)
class StatsOptions(LayerOptions):
    """Which statistics are taken, and over which frames."""

    config: str = setting(doc="mean[+stddev][+count](first:input-period:stats-period:last)")
    dim: int = dimension(0, "Checked, if it is given")


@dataclass(frozen=True)
class _Statistics:
    """What the option `config` asks for. The window and the periods are in frames."""

    with_stddev: bool
    with_count: bool
    first: int
    last: int
    input_period: int  # Between the frames that are counted.
    stats_period: int  # Between the frames at which the statistics are renewed.


@register("stats-layer")
def stats(layer: LayerBuilder, options: StatsOptions) -> Value:
    """Sum the input over each stats period, and pool those sums over a window."""
    source = layer.read(options.input)
    statistics = _parse_config(options.config)
    moments_dim = 2 * source.dim if statistics.with_stddev else source.dim
    count_dim = 1 if statistics.with_count else 0
    dim = count_dim + moments_dim
    if options.dim not in (0, dim):
        raise InputError(f"dim={options.dim}, but these statistics have {dim} columns")

    window = f"{-statistics.first}-{statistics.last}"
    sums = layer.apply(
        f"-extraction-{window}",
        "StatisticsExtraction",
        source,
        1 + moments_dim,  # The sums always start with their count.
        input_dim=source.dim,
        input_period=statistics.input_period,
        output_period=statistics.stats_period,
        include_variance=statistics.with_stddev,
    )
    pooled = layer.apply(
        f"-pooling-{window}",
        "StatisticsPooling",
        sums,
        dim,
        input_dim=sums.dim,
        input_period=statistics.stats_period,
        left_context=-statistics.first,
        right_context=statistics.last,
        num_log_count_features=count_dim,
        output_stddevs=statistics.with_stddev,
    )
    return rounded(pooled, statistics.stats_period)


def _parse_config(text: str) -> _Statistics:
    match = _CONFIG.fullmatch(text)
    if not match:
        raise InputError(
            f"config={quoted(text)} must look like mean+stddev+count(-99:3:9:99), "
            "where +stddev and +count are optional"
        )
    first, input_period, stats_period, last = map(int, match["frames"].split(":"))
    if not first <= 0 <= last:
        raise InputError(f"the window in config, from {first} to {last}, must include frame 0")
    periods_fit = min(input_period, stats_period) >= 1 and stats_period % input_period == 0
    if not periods_fit or first % stats_period or last % stats_period:
        raise InputError(
            f"in config, {first} and {last} must be multiples of the stats period, {stats_period}, "
            f"and that a positive multiple of the input period, {input_period}"
        )
    return _Statistics(
        with_stddev=bool(match["stddev"]),
        with_count=bool(match["count"]),
        first=first,
        last=last,
        input_period=input_period,
        stats_period=stats_period,
    )
