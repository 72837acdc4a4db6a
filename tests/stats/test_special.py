import numpy as np
import pytest
import scipy.special

from monitor.stats import special

pytestmark = pytest.mark.filterwarnings("error")


def test_expit_equals_scipy():
    values = np.array([-np.inf, -1e4, -700, -30, -1e-9, 0, 2.5, 40, 1e4, np.inf, np.nan])
    np.testing.assert_allclose(special.expit(values), scipy.special.expit(values), rtol=1e-14, atol=1e-300)


@pytest.mark.parametrize("name", ["xlogy", "kl_div"])
def test_deviances_equal_scipy(name):
    x, y = np.meshgrid(*[[-1e-16, 0, 1e-9, 0.3, 1, 7, 1e9]] * 2)
    np.testing.assert_allclose(getattr(special, name)(x, y), getattr(scipy.special, name)(x, y), rtol=1e-14)


def test_digamma_equals_scipy():
    values = np.array([np.geomspace(1, 1e12, 500), np.linspace(1, 12, 500)])
    np.testing.assert_allclose(special.digamma(values), scipy.special.digamma(values), rtol=1e-15, atol=2e-15)
