"""The one bootstrap. A statistic is computed for each row of `weights`: first on the data, then on resamples."""

import numpy as np

from cpo.settings import Json

RESAMPLES = 1000
MOST_OMISSIONS = 200


def weights(count: int, seed: int) -> np.ndarray:
    """How often each of `count` units is taken. Statistics that share the weights are paired.

    The first row takes each once. RESAMPLES rows draw them at random. The last rows each omit a unit, or
    a group of units if there are many, for the jackknife.
    """
    resamples = np.random.default_rng(seed).multinomial(count, np.full(count, 1 / count), RESAMPLES)
    groups = min(count, MOST_OMISSIONS) if count > 1 else 0
    omissions = np.arange(count) % MOST_OMISSIONS != np.arange(groups)[:, None]
    return np.vstack([np.ones(count, int), resamples, omissions])


def interval(values: np.ndarray, count: int) -> tuple[float, float]:
    """A 95% interval around values[0], from a statistic's values under the `weights` for `count` units.

    It has the percentile interval's two arms, with two corrections for pooled scores such as mIoU, whose
    rare classes drop out of resamples. That understates the spread, so the arms are widened to the
    jackknife's, with Student's t. It also moves the resamples to one side of the estimate, as the
    estimate is moved from the score on more data, so the other arm grows by that drift.
    """
    from scipy.stats import norm, t

    groups = min(count, MOST_OMISSIONS)
    estimate, resampled, omitted = values[0], values[1:-groups], values[-groups:]
    jackknife = np.sqrt((groups - 1) * omitted.var())
    widening = t.ppf(0.975, count - 1) / norm.ppf(0.975) * max(1, jackknife / (resampled.std() or np.inf))

    low, middle, high = np.percentile(resampled, [2.5, 50, 97.5])
    drift = middle - estimate
    below = widening * (middle - low) + max(drift, 0)
    above = widening * (high - middle) + max(-drift, 0)
    return float(estimate - below) + 0.0, float(estimate + above) + 0.0


def estimate(name: str, values: np.ndarray, count: int, limit: float | None = None) -> Json:
    """{name: the estimate, name_ci: its interval}. Both are null unless every resample has a value.

    The interval does not cross `limit`, which the statistic cannot pass.
    """
    if not np.isfinite(values).all():
        return {name: None, f"{name}_ci": None}
    value = float(values[0]) + 0.0  # Adding zero turns -0.0 into 0.0.
    if count < 2:
        return {name: value, f"{name}_ci": None}
    low, high = interval(values, count)
    if limit is not None:
        low, high = (low, min(high, max(limit, value))) if values.mean() <= limit else (max(low, limit), high)
    return {name: value, f"{name}_ci": [low, high]}


def ratio(name: str, above: np.ndarray, below: np.ndarray, count: int) -> Json:
    """`above` over `below`, where `below` may not be resolved from zero. The interval then has no upper end."""
    inverse = estimate(name, below / np.where(above > 0, above, np.nan), count)
    if inverse[name] is None or inverse[name] <= 0:
        return {name: None, f"{name}_ci": None}
    low, high = inverse[f"{name}_ci"]
    return {name: 1 / inverse[name], f"{name}_ci": [1 / high, 1 / low if low > 0 else None]}
