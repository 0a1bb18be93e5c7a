"""Checks on builders' options, which arrive from YAML, JSON or flags."""

from fractions import Fraction
from numbers import Integral, Real
from typing import Any

from hf_divbias.errors import UserError


def exact(share: float) -> Fraction:
    """Return the fraction that a float stands for, so that 0.29 of 100 rows is 29 and 1/3 of 3 rows is 1."""
    return Fraction(float(share)).limit_denominator(10**6)


def require_share(name: str, value: Any) -> None:
    """Refuse anything but a number from 0 to 1."""
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) <= 1:
        raise UserError(f"{name} is {value!r}, but must be a number from 0 to 1.")


def require_shares(name: str, values: Any) -> None:
    """Refuse anything but a list of one or more numbers from 0 to 1."""
    if not isinstance(values, list | tuple) or not values:
        raise UserError(f"{name} is {values!r}, but must be a list of numbers from 0 to 1, such as [0.7, 0.9].")
    for value in values:
        require_share(f"One of {name}", value)


def require_count(name: str, value: Any, minimum: int = 1, optional: bool = False) -> None:
    """Refuse anything but a whole number of at least `minimum`, or None if the option is `optional`."""
    if value is None and optional:
        return
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise UserError(f"{name} is {value!r}, but must be a whole number of at least {minimum}.")


def require_flag(name: str, value: Any) -> None:
    """Refuse anything but a boolean: the string "false" would count as true."""
    if not isinstance(value, bool):
        raise UserError(f"{name} is {value!r}, but must be true or false.")
