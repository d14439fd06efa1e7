"""The optional members of a learner. They are read here, once, for built-in and users' alike."""

import inspect
import math
from collections.abc import Collection
from dataclasses import dataclass

import optax

from jaxgtd.algorithms.control import ACTING, BEHAVIOUR, IncrementalControl, NamedPolicy
from jaxgtd.algorithms.protocols import (
    ControlLearner,
    Learner,
    SummingLearner,
    Theory,
    TwoVectorLearner,
)
from jaxgtd.algorithms.step_size import StepSize
from jaxgtd.errors import InputError, suggestion
from jaxgtd.kernels.parameters import members
from jaxgtd.values import canonical, number, read_members, shown

_BOOTSTRAPS = ("sampled", "expected", "greedy")
# A subclass that has one of these may use the weights in a way that sparse ones do not allow.
_USES_WEIGHTS = {"init", "update", "estimate", "act", "auxiliary"}
_USES_WEIGHTS |= {"_increments", "_step_sizes", "_moved", "_remember"}


def _declaration(learner: Learner, *names: str) -> tuple[type, set[str]]:
    """Return the nearest class that defines one of `names`, and all that its subclasses define."""
    classes = type(learner).__mro__
    declarer = next((kind for kind in classes if vars(kind).keys() & set(names)), object)
    later = {name for kind in classes[: classes.index(declarer)] for name in vars(kind)}
    return declarer, {name for name in later if not name.startswith(("__", "_abc"))}


def _theory(learner: Learner) -> Theory:
    """Return the theory that a class declares, unless the learner's update is not that class's."""
    declarer, later = _declaration(learner, "declared_theory", "linear_form", "sample_matrices")
    harmless = {*members(learner), *ACTING, "lipschitz", "takes_sparse_features"}
    if later & set(dir(declarer)) - harmless:
        return Theory()
    own = vars(declarer)
    if "declared_theory" in own:
        return own["declared_theory"]
    return Theory(
        linear_form=own.get("linear_form"),
        has_sample_matrices="sample_matrices" in own,
        extragradient=getattr(learner, "extragradient", False),
    )


@dataclass(frozen=True)
class Attributes:
    """The attributes that a learner may have, with what holds of one that lacks them."""

    has_step_size: bool = True
    takes_sparse_features: bool = False  # and `SparseWeights`, where a problem's are sparse
    radius: float | None = None  # of the ball that it projects each weight vector on
    trace_decay: float = 0.0  # errors are measured from TD(λ)'s fixed point
    emphatic: bool = False  # or from emphatic TD's
    bootstrap: str = "sampled"  # in control, whose features are `next_features`
    second_step_size: StepSize | None = None
    step_ratio: float | None = None
    optimizer: optax.GradientTransformation | None = None
    seeks_saddle_point: bool = False  # its two vectors play a game, and so have a `gap`
    solves_saddles: bool = False  # it is for saddle problems alone
    unused_settings: Collection[str] = ()  # giving one of these is a mistake


@dataclass(frozen=True)
class Traits(Attributes):
    """A learner's attributes, with its theory and the optional methods that it has."""

    theory: Theory = Theory()  # noqa: RUF009 - a tuple
    policy: NamedPolicy | None = None  # in control, if it acts by a built-in one
    acts: bool = False
    takes_allowed: bool = False
    has_auxiliary: bool = False
    has_auxiliary_matrix: bool = False
    folds_sums: bool = False

    @property
    def keeps_trace(self) -> bool:
        return bool(self.trace_decay or self.emphatic)

    @property
    def follows_behaviour(self) -> bool:
        return self.policy is not None and self.policy.name == BEHAVIOUR

    @classmethod
    def of(cls, learner: Learner) -> "Traits":
        name, found = type(learner).__name__, read_members(Attributes, learner)
        if isinstance(found.get("radius"), float) and found["radius"] == math.inf:
            del found["radius"]
        for key in {"radius", "trace_decay"} & set(found):
            found[key] = number(f"{name}.{key}", found[key], least=0)
        if not isinstance(found.get("second_step_size"), StepSize):
            found.pop("second_step_size", None)
        declarer, later = _declaration(learner, "takes_sparse_features")
        if declarer is object or later & _USES_WEIGHTS:
            found["takes_sparse_features"] = False
        if isinstance(learner, ControlLearner):
            if (bootstrap := found.get("bootstrap", "sampled")) not in _BOOTSTRAPS:
                hint = suggestion(canonical(bootstrap), _BOOTSTRAPS)
                raise InputError(f"{name}.bootstrap cannot be {shown(bootstrap)}. {hint}")
            found["acts"] = True
            found["takes_allowed"] = "allowed" in inspect.signature(learner.act).parameters
        return cls(
            **found,
            theory=_theory(learner),
            policy=learner.named_policy() if isinstance(learner, IncrementalControl) else None,
            has_auxiliary=callable(getattr(learner, "auxiliary", None)),
            has_auxiliary_matrix=isinstance(learner, TwoVectorLearner),
            folds_sums=isinstance(learner, SummingLearner),
        )
