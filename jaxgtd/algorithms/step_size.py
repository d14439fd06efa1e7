"""Step-size schedules."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxgtd.errors import InputError
from jaxgtd.kernels import power_step_size
from jaxgtd.kernels.parameters import Parameters
from jaxgtd.kernels.transition import Scalar
from jaxgtd.theory.schedules import PowerLaw
from jaxgtd.values import number, set_fields, shown


@dataclass(frozen=True)
class StepSize(Parameters):
    """scale / (t + offset)^power / steps^horizon_power, times `schedule(t)` if there is one."""

    scale: float = 1.0
    power: float = 0.0
    offset: float = 1.0
    horizon_power: float = 0.0
    schedule: Callable[[Array], Scalar] | None = None

    def __post_init__(self) -> None:
        power = number("power", self.power, least=0)
        set_fields(
            self,
            scale=number("scale", self.scale, above=0),
            power=power,
            offset=number("offset", self.offset, above=0),
            horizon_power=number("horizon_power", self.horizon_power, least=0),
        )
        if self.schedule is not None and not callable(self.schedule):
            raise InputError(f"schedule must be a function of t, not {shown(self.schedule)}.")

    def for_horizon(self, steps: int) -> "StepSize":
        """Return the same schedule with the horizon's factor moved into the scale."""
        scale = self.scale * float(steps) ** -self.horizon_power
        return replace(self, scale=scale, horizon_power=0.0)

    @property
    def power_law(self) -> PowerLaw:
        """The same steps in NumPy, but for `schedule` and the horizon."""
        return PowerLaw(self.scale, self.power, self.offset)

    def __call__(self, t: ArrayLike) -> Array:
        size = power_step_size(t, self.scale, self.power, self.offset)
        if self.schedule is None:
            return size
        return size * jnp.asarray(self.schedule(jnp.asarray(t)), size.dtype)
