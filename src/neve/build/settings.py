"""Switches in the environment."""

import os


def is_on(variable: str, *, default: bool = False) -> bool:
    value = os.environ.get(variable, "")
    word = value.strip().lower()
    if word not in ("", "0", "false", "no", "off", "1", "true", "yes", "on"):
        raise ValueError(f"{variable} is {value!r}: it must be 0 or 1")
    return word in ("1", "true", "yes", "on") if word else default
