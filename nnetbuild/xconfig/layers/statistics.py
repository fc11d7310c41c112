"""The mean and standard deviation over a window of frames."""

import re
from dataclasses import dataclass

from nnetbuild.config.options import dimension
from nnetbuild.errors import InputError, quoted
from nnetbuild.settings import setting
from nnetbuild.xconfig.layer import Layer
from nnetbuild.xconfig.options import LayerOptions
from nnetbuild.xconfig.registry import register
from nnetbuild.xconfig.values import Value, wrap

_CONFIG = re.compile(r"mean(\+stddev)?(\+count)?\(((?:-?[0-9]{1,9}:){3}-?[0-9]{1,9})\)")


@dataclass(kw_only=True)
class StatsOptions(LayerOptions):
    config: str = setting(doc="mean[+stddev][+count](first:input-period:stats-period:last)")
    dim: int = dimension(0, "Checked, if it is given")


@register("stats-layer")
def stats(layer: Layer, options: StatsOptions) -> Value:
    """Statistics of a window, renewed once in each stats period."""
    source = layer.read(options.input)
    match = _CONFIG.fullmatch(options.config)
    if not match:
        raise InputError(
            f"config={quoted(options.config)} must look like mean+stddev+count(-99:3:9:99), "
            "where +stddev and +count are optional"
        )
    stddev, count = bool(match[1]), bool(match[2])
    first, input_period, period, last = map(int, match[3].split(":"))
    if not first <= 0 <= last:
        raise InputError(f"the window in config, from {first} to {last}, must include frame 0")
    if min(input_period, period) < 1 or period % input_period or first % period or last % period:
        raise InputError(
            f"in config, {first} and {last} must be multiples of the stats period, {period}, "
            f"and that a positive multiple of the input period, {input_period}"
        )
    moments = source.dim * (1 + stddev)
    if options.dim not in (0, moments + count):
        raise InputError(f"dim={options.dim}, but these statistics have {moments + count} columns")
    sums = layer.apply(
        f"-extraction-{-first}-{last}",
        "StatisticsExtraction",
        source,
        1 + moments,
        input_dim=source.dim,
        input_period=input_period,
        output_period=period,
        include_variance=stddev,
    )
    pooled = layer.apply(
        f"-pooling-{-first}-{last}",
        "StatisticsPooling",
        sums,
        moments + count,
        input_dim=sums.dim,
        input_period=period,
        left_context=-first,
        right_context=last,
        num_log_count_features=int(count),
        output_stddevs=stddev,
    )
    return wrap("Round", pooled, period)
