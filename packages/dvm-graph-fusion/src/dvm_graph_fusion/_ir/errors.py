class DeclinedError(Exception):
    """Some work stays with PyTorch; the message says why."""


class MalformedProgramError(ValueError):
    """A program breaks the rules of the IR."""
