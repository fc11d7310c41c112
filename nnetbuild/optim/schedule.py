"""Learning-rate schedules."""


def learning_rate(step: int, total: int, initial: float, final: float, warmup: int = 0) -> float:
    """The rate for update number `step`, from 0: Kaldi's exponential decay, after a linear rise."""
    decayed: float = initial * (final / initial) ** (step / max(total - 1, 1))
    return decayed * min(1.0, (step + 1) / (warmup + 1))
