"""The learning rate of each step."""


def learning_rate(step: int, total: int, initial: float, final: float, warmup: int = 0) -> float:
    """Return the rate for `step`, counted from 0, of a run of `total` steps.

    As in Kaldi, it decays exponentially from `initial` at the first step to `final` at the last.
    Over the first `warmup` steps, it is multiplied by a factor that rises linearly toward 1.
    """
    progress = step / max(total - 1, 1)
    decayed: float = initial * (final / initial) ** progress
    return decayed * min(1.0, (step + 1) / (warmup + 1))
