"""Brings the selected parts into a worker."""

from typing import Any

from vllm.distributed import get_tp_group
from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

import neve
from neve.engines import all_reduce
from neve.engines.selection import selected_parts
from neve.engines.start import START
from neve.engines.vllm import attention, experts, linear, recurrent, rope


def take(worker: Any) -> None:
    config, parts, load_model = worker.vllm_config, selected_parts(), worker.load_model
    prefer(config, parts)

    def load_and_finish(*arguments: Any, **options: Any) -> None:
        load_model(*arguments, **options)
        if "all_reduce" in parts:
            all_reduce.take(get_tp_group().device_communicator, get_tp_group().cpu_group)
        finish(config, worker.get_model(), parts)

    worker.load_model = load_and_finish


def prefer(config: Any, parts: tuple[str, ...]) -> None:
    """Before the model is built: puts neve's kernels first among those that its layers choose from."""
    # vLLM keeps compiled graphs under a digest of its configuration, and those of other parts must not be found.
    config.additional_config = {**config.additional_config, "neve": [neve.__version__, *parts]}
    if config.model_config.use_mla:
        register_backend(AttentionBackendEnum.CUSTOM, "neve.engines.vllm.mla.NeveMlaBackend")
    if "linear" in parts:
        linear.prefer()
    if "experts" in parts:
        experts.prefer()


def finish(config: Any, model: Any, parts: tuple[str, ...]) -> None:
    """Once the model is loaded, and before it is traced."""
    for module in model.modules():
        attention.note(module, config)
        if "linear" in parts:
            linear.note_unquantized(module)
        if "experts" in parts:
            experts.note(module, config)
        if "rope" in parts:
            rope.take(module, config)
        if "recurrent" in parts:
            recurrent.take(module, config)
    START.finish()
