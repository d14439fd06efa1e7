from dataclasses import dataclass

import jax
import jax.numpy as jnp

NOISE = 1.0


@dataclass(frozen=True)
class HeavyBall:
    momentum: float = 0.0

    def init(self, key):
        return {"x": jax.random.uniform(key, (2,)), "velocity": jnp.zeros(2)}

    def step(self, state, key, step_size):
        gradient = state["x"] - 1 + NOISE * jax.random.normal(key, (2,))
        velocity = self.momentum * state["velocity"] - step_size * gradient
        return {"x": state["x"] + velocity, "velocity": velocity}

    def estimate(self, state):
        return state["x"]

    def fixed_point(self):
        return jnp.ones(2)


def speed(state, solution):
    return jnp.linalg.norm(state["velocity"]) / jnp.linalg.norm(solution.fixed_point)
