"""Where a stable learner's error goes in the long run: its rate, its bias and its floor."""

from contextlib import suppress

import numpy as np

from jaxgtd.errors import Unavailable, sentences
from jaxgtd.theory.chains.streams import Cancelling, require_noise
from jaxgtd.theory.predictions.asymptotes import Asymptote, asymptote, noiseless
from jaxgtd.theory.predictions.floors import StationaryMoments
from jaxgtd.theory.predictions.models import Model
from jaxgtd.theory.schedules import Steps

_FIRST_ORDER = "the constant holds to first order in the step size."
_ELSEWHERE = "the learner's limit is not the fixed point that it is measured against."


def exact_moments(model: Model, steps: Steps) -> StationaryMoments | None:
    """Return the stationary moments under a constant step, where they can be computed."""
    if model.noisy and not (steps.decay or model.wanders):
        with suppress(Unavailable):
            return model.stationary(steps.scale)
    return None


def long_run_error(model: Model, steps: Steps, average: str, horizon: int) -> Asymptote:
    """Return the asymptote. Of an average's two terms, the larger at `horizon` leads."""
    if model.wanders:
        return Asymptote(reason="samples move θ among the solutions, so it has no limit.")
    try:
        if model.noisy and not steps.decay:
            return _constant_step(model, steps, average, horizon)
        found = asymptote(model, steps, average) if steps.decay else noiseless(steps, average)
    except Cancelling as reason:
        return Asymptote(reason=str(reason))
    if steps.decay and not steps.converge:
        return found
    offset = model.limit_offset
    found = found._replace(bias=offset, floor=float(offset @ offset))
    if offset.any():
        return found._replace(
            exponent=0.0,
            covariance=np.outer(offset, offset),
            reason=_ELSEWHERE,
            lesser=(0, 0) if found.covariance is None else (found.exponent, found.constant),
        )
    return found


def _constant_step(model: Model, steps: Steps, average: str, horizon: int) -> Asymptote:
    limit_offset, mean = model.limit_offset, None
    reasons = [_ELSEWHERE] if limit_offset.any() else []
    if (exact := exact_moments(model, steps)) is not None:
        spread = exact.second - np.outer(exact.mean, exact.mean)
        visible = exact.mean @ exact.mean > 1e-20 * np.trace(exact.second)
        mean = exact.mean if visible else 0 * limit_offset
        noise = spread if average == "none" else require_noise(exact.variance, np.trace(spread))
    else:
        try:
            noise = steps.scale * model.spread if average == "none" else model.variance
        except Unavailable as reason:
            return Asymptote(0.0 if average == "none" else np.nan, reason=str(reason))
        reasons.append(_FIRST_ORDER)
        with suppress(Unavailable):
            mean = steps.scale * model.inverse @ model.drift
    bias = None if mean is None else limit_offset + mean
    known = limit_offset if bias is None else bias
    squared = np.outer(known, known)
    if average == "none":
        second = noise + (np.outer(limit_offset, limit_offset) if exact is None else squared)
        if bias is None:
            reasons.append("the bias is of order α, and is not known.")
        return Asymptote(0.0, second, sentences(reasons), bias=bias, floor=float(np.trace(second)))
    variance, floor = noise * (2 if average == "tail" else 1), float(known @ known)
    if floor > np.trace(variance) / horizon:
        lesser = -1.0, float(np.trace(variance))
        return Asymptote(0.0, squared, sentences(reasons), lesser, bias, floor)
    if bias is None:
        reasons.append("the error ends at a floor of order α², which is not known.")
        return Asymptote(-1.0, variance, sentences(reasons))
    if floor:
        reasons.insert(0, f"the error ends at a floor of {floor:.3g}, from the average's bias.")
    return Asymptote(-1.0, variance, sentences(reasons), (0.0, floor), bias, floor)
