"""Every error that Inkstream raises on purpose. Each message is one line, fit to show a user."""


class InkstreamError(Exception):
    """The root of the tree."""


class CheckpointError(InkstreamError):
    """A model cannot be found, read or understood."""


class DeviceError(InkstreamError):
    """A model cannot run on the device, or with the settings, that were asked for."""


class RequestError(InkstreamError, ValueError):
    """A prompt or an option is refused. `param` names the field at fault."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class ContextLengthError(RequestError):
    """A prompt, or a prompt with its answer, does not fit."""


class UnsupportedFieldError(RequestError):
    """A request asks for something that other servers do, and this one does not."""


class QueueFullError(InkstreamError):
    """The engine holds as many requests as it may. A later try can succeed."""


class EngineError(InkstreamError):
    """The engine has stopped, or could not finish a request."""


class LogitsError(EngineError):
    """No token can be drawn. The engine is well, and the same request would fail again."""

    def __str__(self) -> str:
        return (
            "the model's logits are not finite numbers: "
            "its weights are damaged, or it needs precision 32"
        )


class VectorError(LogitsError):
    """The same, of an embedding model."""

    def __str__(self) -> str:
        return super().__str__().replace("logits", "vectors")
