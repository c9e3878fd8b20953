"""The plugin for vLLM, which `--attention-backend neve` selects."""

import contextlib
import functools
from typing import Any

from neve.engines.selection import is_supported

BACKEND = "neve.engines.vllm.attention.NeveBackend"
_REFUSAL = "neve.engines.vllm.unsupported.NeveBackend"


def register() -> None:
    """vLLM calls this in each of its processes, whichever backend it runs."""
    # Another version may keep its registry elsewhere, and must still start.
    with contextlib.suppress(ImportError, AttributeError):
        from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

        # vLLM has one place for a backend from outside.
        if AttentionBackendEnum.CUSTOM.is_overridden():
            return
        register_backend(AttentionBackendEnum.CUSTOM, BACKEND if is_supported("vllm") else _REFUSAL)
        AttentionBackendEnum._member_map_["NEVE"] = AttentionBackendEnum.CUSTOM
        if is_supported("vllm"):
            _watch_workers()


def _watch_workers() -> None:
    """A worker is the first to know the configuration in the process that builds the model."""
    from vllm.v1.attention.backends.registry import AttentionBackendEnum
    from vllm.v1.worker.worker_base import WorkerBase

    initialize = WorkerBase.__init__

    @functools.wraps(initialize)
    def initialize_and_take(worker: Any, *arguments: Any, **options: Any) -> None:
        initialize(worker, *arguments, **options)
        backend = worker.vllm_config.attention_config.backend
        if backend is AttentionBackendEnum.CUSTOM and backend.get_path().startswith(__name__):
            from neve.engines.vllm.worker import take

            take(worker)

    WorkerBase.__init__ = initialize_and_take
