"""Sparse linear systems of the form (I − P) x = b, at any size."""

import numpy as np
from scipy import sparse
from scipy.sparse import linalg

from jaxgtd.errors import Unavailable
from jaxgtd.typing import Floats

# The most states for which a dense states-by-states array is made.
DENSE_STATES = 2_000


def resolve(moves: sparse.sparray, right: Floats) -> Floats:
    """Return (I − moves)⁻¹ right, for a non-negative matrix whose powers vanish."""
    try:
        return _solved(sparse.csr_array(sparse.eye_array(moves.shape[0]) - moves), right)
    except (np.linalg.LinAlgError, RuntimeError):
        raise Unavailable("its equations are singular to within rounding.") from None


def _solved(system: sparse.csr_array, right: Floats) -> Floats:
    size = system.shape[0]
    if size <= DENSE_STATES:
        return np.linalg.solve(system.toarray(), right)
    # A well-connected chain fills a factorisation in, but a Krylov method converges on it at once.
    # A chain that defeats the Krylov method mixes slowly, so it has small cuts and factorises well.
    columns = []
    for column in right.reshape(size, -1).T:
        if (found := _by_krylov(system, column)) is None:
            return linalg.splu(system.tocsc()).solve(right)
        columns.append(found)
    return np.stack(columns, axis=1).reshape(right.shape)


def _by_krylov(system: sparse.csr_array, right: Floats) -> Floats | None:
    """BiCGSTAB's steps are the cheaper, but it may stall. LGMRES carries on from where it ends."""
    with np.errstate(all="ignore"):
        found, _ = linalg.bicgstab(system, right, rtol=1e-14, maxiter=150)
        if not np.linalg.norm(system @ found - right) < np.linalg.norm(right):
            found = np.zeros(right.size)
    # Rounding leaves a residual in proportion to the solution, which may dwarf the right side.
    rounding = 1e-15 * np.linalg.norm(found)
    found, unfinished = linalg.lgmres(system, right, found, rtol=1e-13, atol=rounding, maxiter=30)
    scale = np.linalg.norm(found) + np.linalg.norm(right)
    return None if unfinished and np.linalg.norm(system @ found - right) > 1e-14 * scale else found
