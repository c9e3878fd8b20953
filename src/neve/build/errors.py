"""neve's own exceptions. A malformed call raises ValueError or TypeError instead."""


class UnsupportedError(NotImplementedError):
    """The call is sound, but no kernel serves it."""


class BuildError(RuntimeError):
    """A kernel could not be compiled, stored or loaded."""
