"""Brings the selected parts into a scheduler's process."""

import functools
from collections.abc import Collection
from typing import Any

from sglang.srt.distributed import get_tp_group
from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from neve.engines import all_reduce
from neve.engines.sglang import attention, experts, linear, recurrent, rope
from neve.engines.start import START


def take(parts: Collection[str], *, batch_invariant: bool) -> None:
    """Each hook is given the function that it wraps, for the calls that neve does not serve."""
    hooks = attention.HOOKS | {
        "sglang.srt.model_executor.model_runner.ModelRunner.load_model": functools.partial(_load_model, parts)
    }
    if "linear" in parts:
        hooks |= linear.hooks(batch_invariant)
    if "experts" in parts:
        hooks |= experts.HOOKS
    if "recurrent" in parts:
        hooks |= recurrent.hooks()
    for target, hook in hooks.items():
        HookRegistry.register(target, hook, HookType.AROUND)
    HookRegistry.apply_hooks()
    # SGLang only logs a hook that it could not apply.
    if failed := hooks.keys() - HookRegistry._patched:
        raise RuntimeError(f"neve's plugin could not hook {', '.join(sorted(failed))}: the log above says why")


def _load_model(parts: Collection[str], load_model: Any, runner: Any) -> None:
    load_model(runner)
    if "all_reduce" in parts and not runner.is_draft_worker:
        all_reduce.take(get_tp_group(), get_tp_group().cpu_group)
    finish(runner.model, runner.model_config, runner.server_args, parts)


def finish(model: Any, model_config: Any, server_args: Any, parts: Collection[str]) -> None:
    device, dtype = next(model.parameters()).device, model_config.dtype
    for module in model.modules():
        attention.note(module, dtype, device, server_args.kv_cache_dtype)
        if "linear" in parts:
            linear.note(module, dtype)
        if "experts" in parts:
            experts.note(module, dtype)
        if "rope" in parts and not server_args.is_embedding:
            rope.take(module, dtype)
        if "recurrent" in parts:
            recurrent.take(module, model_config, batch_invariant=bool(server_args.enable_deterministic_inference))
    START.finish()
