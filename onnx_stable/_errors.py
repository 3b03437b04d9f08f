"""The one exception that callers are meant to catch."""


class InputError(ValueError):
    """A bad file, argument or installation. The message is one line: the cause and the remedy."""
