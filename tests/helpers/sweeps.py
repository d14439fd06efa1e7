"""Small sweeps and problems that several tests share."""

import sys

import numpy as np
import pytest

from jaxgtd.cli import main
from jaxgtd.sweeps.tables import merged, nested

MDP = {
    "transitions": [
        [[0.5, 0.5, 0.0], [0.0, 0.25, 0.75]],
        [[0.25, 0.25, 0.5], [1.0, 0.0, 0.0]],
        [[0.0, 0.5, 0.5], [0.5, 0.25, 0.25]],
    ],
    "rewards": [[1, 0], [0, 2], [1, 1]],
    "discount": 0.5,
    "features": [[1.0, 0.0], [0.0, 1.0], [0.5, -0.5]],
    "behaviour": [[0.5, 0.5], [0.25, 0.75], [0.5, 0.5]],
    "target": [[0.25, 0.75], [0.5, 0.5], [0.75, 0.25]],
}


def sweep(**changes):
    base = {"steps": 600, "seeds": 16, "checkpoints": [0, 10, 300, 600]}
    base |= {"problem": MDP, "algorithm": {"name": "gtd2"}, "step_size": {"scale": 0.1}}
    if "problem" in changes or "steps" in changes:
        del base["problem" if "problem" in changes else "checkpoints"]
    if "steps" in changes:
        base.pop("checkpoints", None)
    return merged(base, nested(changes))


def same_numbers(first, second):
    assert set(first.data_vars) == set(second.data_vars)
    for name in first.variables:
        np.testing.assert_array_equal(first[name].values, second[name].values, err_msg=name)


def command(capsys, *arguments):
    """Run the command line in this process, and return its status, output and errors."""
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as stopped:
        patch.setattr(sys, "argv", ["jaxgtd", *map(str, arguments)])
        patch.setattr("signal.signal", lambda *_: None)
        main()
    return stopped.value.code or 0, *capsys.readouterr()
