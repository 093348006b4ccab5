"""The error for input that a user can put right."""


class InputError(ValueError):
    """A setting, file or model that kvtide cannot use. The message is one line: the cause, and what to change."""
