"""The errors that convscope raises on purpose. The command line turns each into one message."""


class Error(RuntimeError):
    """Something could not be done here: no GPU, no compiler, a worker that would not start."""


class InputError(Error, ValueError):
    """An argument or a file is wrong. The message names the cause."""
