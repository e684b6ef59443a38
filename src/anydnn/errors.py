"""The errors that anydnn raises. A message names the node or input, the rule and what it got."""


class Error(Exception):
    """The base of every error that anydnn raises on purpose."""


class ShapeError(Error, ValueError):
    """An operation's operands or parameters do not fit together."""


class InputError(Error, ValueError):
    """A value or option given by the caller is not what was declared."""


class ModelError(Error):
    """A model file is unreadable or contradicts itself."""


class UnsupportedError(Error):
    """The request is valid, but anydnn or the chosen device cannot serve it."""


class DeviceError(Error):
    """A device or its driver is missing or has failed."""


class OutOfMemoryError(Error):
    """The device cannot hold what was asked of it."""
