"""The exceptions that mpsampler raises."""

__all__ = ["SamplerError", "WorkerError"]


class SamplerError(RuntimeError):
    """A sampler could not do what was asked."""


class WorkerError(SamplerError):
    """Env or policy code raised in a worker, or a worker kept dying.

    Attributes:
        worker: The number of the worker.
        remote_traceback: The worker's traceback as text; empty if it left none.
    """

    def __init__(self, message: str, worker: int | None = None, remote_traceback: str = "") -> None:
        super().__init__(message)
        self.worker = worker
        self.remote_traceback = remote_traceback

    def __str__(self) -> str:
        message = super().__str__()
        if not self.remote_traceback:
            return message
        return f"{message}\n\nIn the worker:\n{self.remote_traceback.rstrip()}"
