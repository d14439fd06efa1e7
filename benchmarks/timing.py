"""Wall-clock timing, with compilation kept apart."""

import time
from collections.abc import Callable
from typing import NamedTuple

import jaxgtd


class Contender(NamedTuple):
    run: Callable  # from a count of steps to the final [step size, seed, d] estimates, or None
    get_ready: Callable = lambda steps: None  # compiles or tabulates for a count of steps, untimed


def through_jaxgtd(workload, **options):
    def run(steps):
        [metric] = (sweep := workload.sweep(steps))["metrics"]
        found = jaxgtd.run(sweep, **options)[metric].isel(step=-1)
        return found.to_numpy().reshape(workload.step_sizes, workload.seeds, -1)

    return Contender(run)


def whole_sweeps(workload, **options):
    """Return jaxgtd as a user runs it. It gives no answer to hold the others to."""

    def run(steps):
        jaxgtd.run(workload.whole_sweep(steps), **options)

    return Contender(run)


def seconds(function, *args, **options):
    began = time.perf_counter()
    function(*args, **options)
    return time.perf_counter() - began


def fastest(functions, repeats):
    """Return each function's least time. They take turns, so that a slow spell falls on all."""
    rounds = [{name: seconds(each) for name, each in functions.items()} for _ in range(repeats)]
    return {name: min(times[name] for times in rounds) for name in functions}


def steps_lasting(contender, target, steps, took):
    """From a first try, find a count of steps that takes about `target` seconds, and its time."""
    while took < 0.7 * target:
        steps = int(steps * min(30, 1.1 * target / took))
        contender.get_ready(steps)
        took = seconds(contender.run, steps)
    return steps, took
