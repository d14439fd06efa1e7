"""A step down a loss is the linear kernel's update."""

import jax
import numpy as np
import pytest

from jaxgtd import kernels


def tdrc_loss(*given, auxiliary):
    return kernels.tdc_loss(*given) + auxiliary @ auxiliary / 2


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("name", ["gtd2", "tdc", "tdrc"])
def test_the_gradient_is_minus_the_update(name, seed):
    random = np.random.default_rng(seed)
    weights, auxiliary, features, following = random.normal(size=(4, 3)).astype(np.float32)
    reward, discount, ratio = random.uniform(0.2, 2, 3).tolist()

    def loss(w, h):
        # A ratio or a reward that comes from the same parameters is still a constant.
        tied = 1 + w[0] - jax.lax.stop_gradient(w[0])
        given = features @ w, reward * tied, discount, following @ w, features @ h, ratio * tied
        if name == "tdrc":
            return tdrc_loss(*given, auxiliary=h)
        return getattr(kernels, f"{name}_loss")(*given)

    sample = kernels.Transition(features, reward, discount, following, ratio)
    expected = getattr(kernels, f"{name}_update")(weights, auxiliary, sample, 1.0)
    found = np.subtract((weights, auxiliary), jax.grad(loss, (0, 1))(weights, auxiliary))
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("loss", [kernels.gtd2_loss, kernels.tdc_loss])
def test_a_batch_is_refused_since_it_could_broadcast_wrongly(loss):
    with pytest.raises(AssertionError, match="rank"):
        loss(np.zeros((4, 1)), np.zeros(4), 0.9, np.zeros((4, 1)), np.zeros((4, 1)))
