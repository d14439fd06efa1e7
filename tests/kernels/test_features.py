import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxgtd.kernels.features import action_blocks, fourier_features, radial_features

# The cube's corners, points inside it, and one far outside.
POINTS = np.vstack([[[0, 0], [1, 1], [0, 1], [40, -9]], np.random.RandomState(0).rand(200, 2)])


def norms(features):
    return np.linalg.norm(jax.jit(jax.vmap(features))(POINTS), axis=1)


def test_fourier_features_by_hand():
    found = fourier_features(jnp.array([0.5, 1 / 3]), 1)
    np.testing.assert_allclose(found, np.array([1, 0.5, 0, -(3**0.5) / 2]) / 2, atol=1e-6)


def test_fourier_norms_reach_one_and_no_further():
    assert norms(lambda point: fourier_features(point, 3)).max() == pytest.approx(1, abs=1e-6)


def test_radial_features_by_hand():
    bumps = np.exp([0, -0.5, -2])
    found = radial_features(jnp.zeros(1), 3, 0.5)
    np.testing.assert_allclose(found, bumps / np.linalg.norm(bumps), 1e-6)


def test_radial_norms_are_one_even_far_from_every_bump():
    np.testing.assert_allclose(norms(lambda point: radial_features(point, 4, 0.01)), 1, 1e-6)


def test_each_action_has_its_own_block():
    assert action_blocks(jnp.array([1.0, 2.0]), 2).tolist() == [[1, 2, 0, 0], [0, 0, 1, 2]]
