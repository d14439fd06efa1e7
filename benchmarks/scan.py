"""`jaxgtd.scan` against the plain JAX that defines it, on the very same step."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax, random

import jaxgtd
from benchmarks.report import Table
from benchmarks.speed import Disagreement
from benchmarks.timing import fastest, seconds

FEATURES = 4


def regression(weights, key):
    """SGD for least squares, on fresh normal data. It logs its loss."""
    draws = random.normal(key, (FEATURES + 1,))
    error = draws[1:] @ (weights - 1) + draws[0]
    return weights - 0.01 * error * draws[1:], error**2


def walk(state, key):
    """Tabular TD on a ring of 16 states. It logs its TD error."""
    here, values = state
    there = (here + jnp.where(random.bernoulli(key), 1, 15)) % 16
    error = (there == 0) + 0.9 * values[there] - values[here]
    return (there, values.at[here].add(0.1 * error)), error


STEPS = {
    "SGD, 4 weights": (regression, lambda runs: jnp.zeros((runs, FEATURES))),
    "tabular TD, 16 states": (walk, lambda runs: (jnp.zeros(runs, int), jnp.zeros((runs, 16)))),
}


def plain(step, length):
    """It sums the outputs as it goes, which is faster than stacking them, and looks for no NaN."""

    def one_run(state, key):
        def summed(carry, t):
            state, output = step(carry[0], random.fold_in(key, t))
            return (state, carry[1] + output), None

        state, total = lax.scan(summed, (state, 0.0), jnp.arange(length))[0]
        return state, total[None] / length

    compiled = jax.jit(jax.vmap(one_run))
    return lambda *given: jax.block_until_ready(compiled(*given))


def scan(settings):
    runs, length = (64, 100) if settings.quick else (4096, 20_000)
    keys, rows = random.split(random.key(0), runs), []
    for name, (step, start) in STEPS.items():
        ours = functools.partial(jaxgtd.scan, step, length=length, device=settings.device)
        calls = {"plain JAX": plain(step, length), "jaxgtd.scan": ours}
        calls = {key: functools.partial(call, start(runs), keys) for key, call in calls.items()}
        first = seconds(calls["jaxgtd.scan"])
        if not np.allclose(*(call()[1] for call in calls.values()), atol=1e-3):
            raise Disagreement(f"jaxgtd.scan differs from plain JAX on {name}.")
        took = fastest(calls, settings.repeats)
        row = {"step": name, **{key: runs * length / time / 1e6 for key, time in took.items()}}
        row["× plain JAX"] = took["plain JAX"] / took["jaxgtd.scan"]
        rows.append(row | {"compile (s)": max(first - took["jaxgtd.scan"], 0.0)})
    return [Table("jaxgtd.scan: million steps a second", rows)]
