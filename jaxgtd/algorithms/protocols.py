"""All that jaxgtd asks of a learner or a recursion. A built-in has no other privilege.

`Traits` is the one place where the optional members are looked for.
"""

import dataclasses
import inspect
import math
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
from jax import Array

from jaxgtd.algorithms.step_size import StepSize
from jaxgtd.errors import InputError, is_ours, suggestion
from jaxgtd.kernels.transition import Scalar, Transition
from jaxgtd.values import canonical, number, shown

Matrices = tuple[np.ndarray, np.ndarray]

_BOOTSTRAPS = ("sampled", "expected", "greedy")
_ACTING = {"act", "policy_probabilities", "_policy_settings", "_acting_weights"}
# Overriding one of these may use the weights in a way that sparse ones do not allow.
_UPDATING = {"init", "update", "estimate", "_increments", "_step_sizes", "_moved", "_remember"}


@runtime_checkable
class Recursion(Protocol):
    """Any stochastic recursion: a frozen dataclass whose fields are its sweep keys.

    It may also have `fixed_point()`, which is called on the host and returns what `estimate` should
    tend to. With a [problem], a field named `sampler` receives its `Sampler`. A field that holds a
    `StepSize` reaches `step` as that step's number.
    """

    def init(self, key: Array) -> Any:
        """Return the first state, which is any pytree of arrays, given a JAX key."""

    def step(self, state: Any, key: Array, step_size: Scalar) -> Any:
        """Return the next state, with the same structure, shapes and types, given a fresh key."""

    def estimate(self, state: Any) -> Any:
        """Return the answer so far: an array or a pytree."""


@runtime_checkable
class Learner(Protocol):
    """A frozen dataclass whose fields are its sweep keys. Its state is any pytree of arrays.

    It may also follow the other protocols here, and have the attributes that `Traits` lists.
    """

    def init(self, weights: Any) -> Any:
        """Return the state at the initial weights."""

    def update(self, state: Any, transition: Transition, step_size: Scalar) -> Any:
        """Return the state after one sample, with the same structure, shapes and types."""

    def estimate(self, state: Any) -> Any:
        """Return the weights that the learner offers as its answer."""


@runtime_checkable
class ControlLearner(Protocol):
    """A learner that chooses its own actions."""

    def act(self, state: Any, action_features: Any, behaviour: Array) -> Array:
        """Return [A] probabilities, given a state's [A, d] features and its fixed behaviour.

        If it also takes the keyword `allowed`, it is told which actions may be taken.
        """


@runtime_checkable
class TwoVectorLearner(Protocol):
    """A learner with a second weight vector h, which tracks M⁻¹(b − Aθ)."""

    def auxiliary(self, state: Any) -> Any:
        """Return h."""

    def auxiliary_matrix(self, covariance: np.ndarray) -> np.ndarray:
        """Return M, given C = E φφᵀ."""


@runtime_checkable
class LinearLearner(Protocol):
    """A learner that states its own theory, which its predictions then come from."""

    def sample_matrices(self, transition: Transition) -> Matrices:
        """Return NumPy's (Â, b̂) such that z moves by α (b̂ − Âz). z starts with the weights."""


class TDMoments(NamedTuple):
    """The matrices that the TD family is built from: of one sample, or their means."""

    a: np.ndarray  # ρ φ (φ − γφ')ᵀ
    b: np.ndarray  # ρ r φ
    c: np.ndarray  # φ φᵀ
    weighted_c: np.ndarray  # ρ φ φᵀ, whose mean is C too


@runtime_checkable
class TDFamilyLearner(Protocol):
    """A linear learner whose matrices follow from TD's, so its mean needs no sum over samples."""

    def linear_form(self, moments: TDMoments) -> Matrices:
        """Return `sample_matrices` of a sample's moments, or the mean matrices of their means."""


@runtime_checkable
class SummingLearner(Protocol):
    """A learner with running sums that would lose digits in a long run."""

    @staticmethod
    def fold_sums(state: Any) -> Any:
        """Return the state with its sums tidied. It is called every 256 steps."""


def _stated(learner: Any, members: Collection[str], unless: Collection[str]) -> str | None:
    """Return which of `members` the nearest class states, unless a subclass overrides `unless`."""
    for kind in type(learner).__mro__:
        if found := [member for member in members if member in vars(kind)]:
            return found[0]
        if any(name in vars(kind) for name in unless):
            break
    return None


def _overridden(learner: Any) -> set[str]:
    """Return what two of a learner's classes both define, but for settings and Python's names."""
    uses = Counter(name for kind in type(learner).__mro__ for name in vars(kind))
    names = {name for name, count in uses.items() if count > 1}
    settings = {field.name for field in dataclasses.fields(learner)}
    return {name for name in names - settings if not name.startswith(("__", "_abc"))}


@dataclass(frozen=True)
class Traits:
    """What a learner declares. Up to `published_as`, these are its attributes of the same names."""

    has_step_size: bool = True
    takes_sparse_features: bool = False  # and `SparseWeights`, where a problem's are sparse
    radius: float | None = None  # of the ball that it projects each weight vector on
    trace_decay: float = 0.0  # errors are measured from TD(λ)'s fixed point
    emphatic: bool = False  # or from emphatic TD's
    bootstrap: str = "sampled"  # in control, whose features are `next_features`
    policy: Any = None  # in control, a built-in policy's name, with the next two as its settings
    inverse_temperature: float = 1.0
    epsilon: float = 0.0
    second_step_size: StepSize | None = None
    step_ratio: float | None = None
    optimizer: Any = None
    extragradient: bool = False  # its `sample_matrices` are applied at a midpoint
    seeks_saddle_point: bool = False  # its two vectors play a game, and so have a `gap`
    solves_saddles: bool = False  # it is for saddle problems alone
    unused_settings: Collection[str] = ()  # giving one of these is a mistake
    published_as: str | None = None  # the built-in method that it is, to which theorems apply
    acts: bool = False
    takes_allowed: bool = False
    has_auxiliary: bool = False
    has_auxiliary_matrix: bool = False
    folds_sums: bool = False
    states_theory: str | None = None  # "linear_form" or "sample_matrices"

    @property
    def keeps_trace(self) -> bool:
        return bool(self.trace_decay or self.emphatic)

    @classmethod
    def of(cls, learner: Any) -> "Traits":
        name, fields = type(learner).__name__, [field.name for field in dataclasses.fields(cls)]
        given = {key: getattr(learner, key, None) for key in fields[: fields.index("published_as")]}
        found = {key: value for key, value in given.items() if value is not None}
        if isinstance(found.get("radius"), float) and found["radius"] == math.inf:
            del found["radius"]
        for key in {"radius", "trace_decay"} & set(found):
            found[key] = number(f"{name}.{key}", found[key], least=0)
        acts = isinstance(learner, ControlLearner)
        if acts and (bootstrap := found.get("bootstrap", "sampled")) not in _BOOTSTRAPS:
            hint = suggestion(canonical(bootstrap), _BOOTSTRAPS)
            raise InputError(f"{name}.bootstrap cannot be {shown(bootstrap)}. {hint}")
        if not isinstance(found.get("second_step_size"), StepSize):
            found.pop("second_step_size", None)
        # A subclass may use the weights in ways of its own, so it must opt in for itself.
        opted_in = _stated(learner, ["takes_sparse_features"], {*_UPDATING, "act", "auxiliary"})
        if not opted_in:
            found.pop("takes_sparse_features", None)
        # Whatever a subclass overrides may change the update, and so outdate its parent's theory.
        updating = _overridden(learner) - {*_ACTING, "lipschitz", "takes_sparse_features"}
        acting = ["act"] if found.get("policy") == "behaviour" else _ACTING
        if not all(is_ours(getattr(type(learner), name, None)) for name in acting):
            found.pop("policy", None)
        method = _stated(learner, ["published_as"], unless=updating)
        return cls(
            **found,
            published_as=learner.published_as if method else None,
            acts=acts,
            takes_allowed=acts and "allowed" in inspect.signature(learner.act).parameters,
            has_auxiliary=callable(getattr(learner, "auxiliary", None)),
            has_auxiliary_matrix=isinstance(learner, TwoVectorLearner),
            folds_sums=isinstance(learner, SummingLearner),
            states_theory=_stated(learner, ["linear_form", "sample_matrices"], unless=updating),
        )
