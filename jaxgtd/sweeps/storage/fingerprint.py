"""Text that changes when a setting or its data does."""

import dataclasses
from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any

import jax
import numpy as np
from scipy import sparse

from jaxgtd.engines.digests import digest
from jaxgtd.errors import is_ours
from jaxgtd.kernels.parameters import is_key

CODE = "<code>"  # stands for anything but data, since code is known by its trace

_LONGEST = 120


def _array_digest(value: Any) -> str:
    array = np.asarray(jax.random.key_data(value) if is_key(value) else value)
    array = array.astype(np.float64 if np.can_cast(array.dtype, np.float64, "same_kind") else str)
    return digest(str(array.shape).encode() + array.tobytes())


def fingerprint(value: Any) -> str:
    """Return plain values as they are, long ones hashed, and `CODE` for any that holds code."""
    if isinstance(value, str | bool | bytes | None):
        return str(value)
    if isinstance(value, Real):
        whole = isinstance(value, Integral) or float(value).is_integer()
        return repr(int(value) if whole else float(value))  # type: ignore[call-overload]
    if isinstance(value, type) and is_ours(value):
        return value.__name__
    if sparse.issparse(value):
        entries = value.tocoo()
        return fingerprint((value.shape, *entries.coords, entries.data))
    if isinstance(value, Mapping) and not dataclasses.is_dataclass(value):
        text = ", ".join(sorted(map(fingerprint, value.items())))
    elif isinstance(value, list | tuple):
        text = ", ".join(map(fingerprint, value))
    elif hasattr(type(value), "__array__") and not dataclasses.is_dataclass(value):
        return _array_digest(value)
    else:
        return CODE
    if CODE in text:
        return CODE
    return f"[{text}]" if len(text) <= _LONGEST else digest(text.encode())
