"""A new learner, swept against TDRC, with its rate tested."""

from dataclasses import dataclass
from pathlib import Path

import jax.numpy as jnp

from jaxgtd.kernels import td_error


@dataclass(frozen=True)
class MomentumTD:
    """TD that steps along a running mean of its updates."""

    momentum: float = 0.5

    def init(self, weights):
        return weights, jnp.zeros_like(weights)

    def update(self, state, transition, step_size):
        weights, velocity = state
        push = transition.ratio * td_error(weights, transition) * transition.features
        velocity = self.momentum * velocity + (1 - self.momentum) * push
        return weights + step_size * velocity, velocity

    def estimate(self, state):
        return state[0]


if __name__ == "__main__":
    import jaxgtd
    from jaxgtd.testing import assert_rate, check_algorithm

    check_algorithm(MomentumTD())
    errors = jaxgtd.run(Path(__file__).with_suffix(".toml")).squared_error
    assert_rate(errors, exponent=-1, window=(1000, 100_000))
    print(errors.mean("seed").isel(step=-1).to_dataframe()[["case", "momentum", "squared_error"]])
