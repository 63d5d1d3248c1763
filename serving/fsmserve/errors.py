"""The errors that stop a server from starting, or reject one request."""

from typing import Literal

from fsmruntime import FsmError

RejectionReason = Literal[
    "source", "not_prebuilt", "limit", "parameter", "max_tokens", "busy", "failure"
]


class SetupError(FsmError):
    """The operator's settings are invalid, or the server's configuration is unsupported."""


class RequestRejectedError(FsmError):
    """A request cannot be served.

    Attributes:
        reason: the label under which the metric `lmfe_refusals_total` counts the request.
        message: the explanation that is sent to the client.
    """

    def __init__(self, reason: RejectionReason, message: str) -> None:
        super().__init__(reason, message)
        self.reason = reason
        self.message = message

    def __str__(self) -> str:
        return self.message
