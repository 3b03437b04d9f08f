"""The polynomials of the special functions that `export_torch` writes in standard operators.

python ops/math/fit_special.py > onnx_stable/_torch/polynomials.json
"""

from __future__ import annotations

import functools
import json
from collections.abc import Callable

import mpmath as mp
from fit_coefficients import Fit, rounded_fit, to_single

Function = Callable[[mp.mpf], mp.mpf]
ROOT = mp.findroot(mp.digamma, 1.46)


def relative(
    name: str, meaning: str, target: Function, ends: tuple[float, float], *terms: int
) -> Fit:
    target = functools.cache(target)
    return Fit(name, meaning, target, lambda x: 1 / abs(target(x)), ends, *terms)


def middle(function: Function) -> Function:
    """function(y) (y + 2), by w = (y - 2) / (y + 2), which takes the cut y <= 0 far away."""

    def target(w: mp.mpf) -> mp.mpf:
        y = 2 * (1 + w) / (1 - w)
        return function(y) * (y + 2)

    return target


def stirling(v: mp.mpf) -> mp.mpf:
    y = 1 / mp.sqrt(v)
    return y * (mp.loggamma(y) - (y - 0.5) * mp.log(y) + y - mp.log(2 * mp.pi) / 2)


def erfinv_ratio(w: mp.mpf) -> mp.mpf:
    """erfinv(x) / x for w = -log(1 - x^2)."""
    x = mp.sqrt(-mp.expm1(-w))
    tail = -w - mp.log1p(x)  # log(1 - x)
    return mp.findroot(lambda z: mp.log(mp.erfc(z)) - tail, mp.sqrt(w)) / x


def fits(root: float, least: float) -> list[Fit]:
    """For a type with this nearest number to the zero of digamma, and this least number."""
    return [
        relative(
            "lgamma",
            "lgamma(y) / ((y - 1) (y - 2)) for 1/2 <= y <= 8",
            middle(lambda y: mp.loggamma(y) / ((y - 1) * (y - 2))),
            (-0.6, 0.6),
            15,
            32,
        ),
        relative(
            "digamma",
            "The slope of digamma from its zero to y, for 1/2 <= y <= 8",
            middle(lambda y: (mp.digamma(y) - mp.digamma(root)) / (y - root)),
            (-0.6, 0.6),
            17,
            35,
        ),
        relative(
            "lgamma_tail",
            "y times what Stirling's formula lacks, by 1 / y^2 for y >= 8",
            stirling,
            (0, 1 / 64),
            3,
            6,
        ),
        relative(
            "digamma_tail",
            "y^2 (log y - 1 / 2y - digamma(y)), by v = 1 / y^2 for y >= 8",
            lambda v: (-mp.log(v) / 2 - mp.sqrt(v) / 2 - mp.digamma(1 / mp.sqrt(v))) / v,
            (0, 1 / 64),
            3,
            6,
        ),
        relative(
            "sine",
            "sin(pi r) / (pi r), by r^2 for |r| <= 1/2",
            lambda v: mp.sincpi(mp.sqrt(v)),
            (0, 0.25),
            5,
            9,
        ),
        relative(
            "cotangent",
            "pi r cot(pi r) (1 - r^2) / (1 - 4 r^2), by r^2 for |r| <= 1/2",
            lambda v: mp.cospi(mp.sqrt(v)) / mp.sincpi(mp.sqrt(v)) * (1 - v) / (1 - 4 * v),
            (0, 0.25),
            5,
            10,
        ),
        relative(
            "erfinv",
            "erfinv(x) / x, by w - 3 for w = -log(1 - x^2) <= 25/4",
            lambda v: erfinv_ratio(v + 3),
            (-3, 3.25),
            12,
            24,
        ),
        relative(
            "erfinv_tail",
            "erfinv(x) / (x sqrt(w)), by 1 / sqrt(w) - 7/32 for larger w",
            lambda v: erfinv_ratio((v + 7 / 32) ** -2) * (v + 7 / 32),
            (float(1 / mp.sqrt(-mp.log(least))) - 7 / 32, 0.4 - 7 / 32),
            12,
            41,
        ),
        relative(
            "exp",
            "(exp(u) - 1 - u) / u^2 for |u| <= 1",
            lambda u: (mp.expm1(u) - u) / u**2,
            (-1, 1),
            8,
            14,
        ),
    ]


def gauss_legendre(count: int) -> tuple[list[mp.mpf], list[mp.mpf]]:
    """Nodes and weights on [0, 1]. NumPy's are 100 ULP off near 0, where the bell is highest."""
    legendre = functools.partial(mp.legendre, count)
    guesses = (-mp.cospi((k + 0.75) / (count + 0.5)) for k in range(count))
    roots = [mp.findroot(legendre, (guess, guess + 1e-6)) for guess in guesses]
    weights = [(1 - x**2) / (count * mp.legendre(count - 1, x)) ** 2 for x in roots]
    return [(1 + x) / 2 for x in roots], weights


def table(
    rounded: Callable[[mp.mpf], float], least: float, fall: int, count: int
) -> dict[str, object]:
    """gammainc sums a density at `count` nodes, over a range in which its log drops by `fall`."""
    root = rounded(ROOT)
    found: dict[str, object] = {"digamma_zero": [root, rounded(mp.digamma(root))]}
    for fit in fits(root, least):
        terms = fit.double_terms if rounded is float else fit.single_terms
        coefficients, error = rounded_fit(fit, terms, rounded)
        found[f"{fit.name} is"] = f"{fit.meaning}, to a relative error of {error:.1e}"
        found[fit.name] = coefficients
    nodes, weights = ([rounded(x) for x in each] for each in gauss_legendre(count))
    return found | {"fall": fall, "nodes": nodes, "weights": weights}


if __name__ == "__main__":
    tables = {
        "float32": table(to_single, 2.0**-149, 30, 24),
        "float64": table(float, 2.0**-1074, 100, 64),
    }
    print(json.dumps(tables).replace(', "', ',\n "'))  # an entry to a line
