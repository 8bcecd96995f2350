"""The check inside a training job. torch is imported only once a model is guarded."""

from trainlint.runtime.guard.callback import GuardCallback
from trainlint.runtime.guard.first_step import Guard, guard
from trainlint.runtime.guard.hooks import GuardError

__all__ = ["Guard", "GuardCallback", "GuardError", "guard"]
