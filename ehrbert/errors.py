"""The errors that mean "the input or the request is wrong", as opposed to a bug."""


class EHRBertError(ValueError):
    """The base of them all. Its message is one line that names the cause, and is safe to show as it is."""


class InputError(EHRBertError):
    """A column cannot be read as it is. The reader that meets this puts the file's name in front of the message."""


class CheckpointError(EHRBertError):
    """A checkpoint is damaged, incomplete or of the wrong kind. The message names the file."""
