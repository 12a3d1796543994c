"""Derives the coefficients in vector_math.h and device.py, highest power first. Needs SciPy."""

import numpy as np
from scipy.special import erf, erfc, log_ndtr, ndtr


def fit(name, x, y, weights, degree):
    """Lawson's method: least squares, reweighted by the errors until the largest weighted error is least."""
    powers, emphasis = np.vander(x, degree + 1), np.ones_like(x)
    for _ in range(400):
        scale = weights * np.sqrt(emphasis)
        coefficients = np.linalg.lstsq(powers * scale[:, None], y * scale, rcond=None)[0]
        errors = np.abs(powers @ coefficients - y) * weights
        emphasis *= errors / errors.max() + 1e-3
        emphasis /= emphasis.mean()
    print(f"{name} (error {errors.max():.1e}): {', '.join(f'{each:.9g}' for each in coefficients)}")


r = np.linspace(-0.3467, 0.3467, 2000)
fit("(exp(r) - 1 - r) / r^2", r, (np.expm1(r) - r) / r**2, r * r / np.exp(r), 4)
r = np.linspace(-0.5, 0.5, 2000)
fit("(2^r - 1) / r", r, (2**r - 1) / r, np.abs(r) / 2**r, 4)
x = np.linspace(1e-3, 0.625, 2000)
fit("(tanh(x) / x - 1) / x^2, in x^2", x * x, (np.tanh(x) / x - 1) / x**2, x * x, 4)
x = np.linspace(1e-4, 1, 2000)
fit("erf(x) / x, in x^2", x * x, erf(x) / x, x / erf(x), 6)
x = np.linspace(1, 4, 2000)
fit("log(erfc(x))", x, np.log(erfc(x)), erfc(x), 6)
x = np.linspace(0, 6, 3000)
for degree in (5, 8):  # these two keep falling beyond the fitted range
    weights = ndtr(-x) * np.log(2) * np.maximum(x, 1) + 1e-7
    fit("log2 of the normal distribution's tail", x, log_ndtr(-x) / np.log(2), weights, degree)
