"""Derives the coefficients of the maths functions, highest power first. Needs SciPy."""

import numpy as np
from scipy.special import erf, erfc, erfcinv, erfcx, erfinv, log_ndtr, ndtr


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
f = np.linspace(np.sqrt(0.5) - 1, np.sqrt(2) - 1, 2000)
fit("(log(1 + f) - f + f^2 / 2) / f^3", f, (np.log1p(f) - f + f * f / 2) / f**3, np.abs(f**3 / np.log1p(f)), 7)
r = np.linspace(-0.3467, 0.3467, 2000)
fit("(expm1(r) - r) / r^2", r, (np.expm1(r) - r) / r**2, np.abs(r * r / np.expm1(r)), 4)
x = np.linspace(1e-2, 0.81, 2000)
fit("(sin(x) / x - 1) / x^2, in x^2", x * x, (np.sin(x) / x - 1) / x**2, x * x, 2)
fit("(cos(x) - 1) / x^2, in x^2", x * x, (np.cos(x) - 1) / x**2, x * x, 3)
x = np.linspace(1e-2, 1, 2000)
fit("(atan(x) / x - 1) / x^2, in x^2", x * x, (np.arctan(x) / x - 1) / x**2, x * x, 7)
x = np.linspace(0, 10.1, 4000)
fit("erfcx(x) * (x + 2), in (x - 2) / (x + 2)", (x - 2) / (x + 2), erfcx(x) * (x + 2), 1 / (erfcx(x) * (x + 2)), 9)
w = np.linspace(1e-3, 5, 2000)
x = np.sqrt(-np.expm1(-w))
fit("erfinv(x) / x, in w - 2.5, where w is -log(1 - x^2)", w - 2.5, erfinv(x) / x, x / erfinv(x), 8)
w = np.linspace(5, 17, 2000)
y = erfcinv(np.exp(-w) / (1 + (x := np.sqrt(-np.expm1(-w))))) / x
fit("the same, in sqrt(w) - 3", np.sqrt(w) - 3, y, 1 / y, 8)
