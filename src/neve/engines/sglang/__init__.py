"""The plugin for SGLang, which `--attention-backend neve` selects.

SGLang's latent attention, sliding windows and speculative decoding know their backends by name. So the plugin runs the
backend named "fa3", with neve's kernels in it, and leaves a mark among the arguments that every process is sent.
"""

import importlib.metadata
import json
import sys
from typing import Any

from neve.engines.selection import check_version, is_supported, selected_parts

_BACKEND_FIELDS = [f"{kind}attention_backend" for kind in ("", "prefill_", "decode_", "speculative_draft_")]
_MARK = "neve_plugin"
_TREE_SAMPLERS = [f"sglang.kernels.ops.speculative.{kind}verify_sampling" for kind in ("", "multi_cta_")]
_SCHEDULER = "sglang.srt.managers.scheduler"
_FLASHINFER_BACKEND = "sglang.srt.layers.attention.flashinfer_backend.FlashInferAttnBackend"


def register() -> None:
    """SGLang calls this in each of its processes, whichever backend it runs."""
    from sglang.srt import server_args
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    is_before_1_0 = not hasattr(server_args.ServerArgs, "resolve_once")
    choices = server_args if is_before_1_0 else sys.modules["sglang.srt.arg_groups.choices"]
    choices.add_attention_backend_choices(["neve"])
    resolve = "__post_init__" if is_before_1_0 else "resolve_once"
    HookRegistry.register(f"{server_args.__name__}.ServerArgs.{resolve}", _mark_if_selected, HookType.BEFORE)
    # A process that will make a scheduler has imported it already, and the others need not.
    if _SCHEDULER in sys.modules:
        HookRegistry.register(f"{_SCHEDULER}.Scheduler.__init__", _take_if_marked, HookType.BEFORE)
        if not (_is_under_neve_run() and is_supported("sglang")):
            return
        if is_before_1_0:
            HookRegistry.register(f"{_FLASHINFER_BACKEND}.__init__", _keep_the_window, HookType.AFTER)
        else:
            for module in _TREE_SAMPLERS:
                HookRegistry.register(f"{module}.tree_speculative_sampling_target_only", _sample_tree, HookType.AROUND)


def _is_under_neve_run() -> bool:
    return any(found.version.endswith("+neve") for found in importlib.metadata.distributions(name="flashinfer-python"))


def _keep_the_window(result: None, backend: Any, *arguments: Any, **options: Any) -> None:
    """SGLang 0.5 leaves the window out of its ragged call for prompts with no prefix. Its paged call has it."""
    if backend.dispatch_reason and backend.dispatch_reason.name == "SLIDING_WINDOW":
        backend.use_paged = True


def _sample_tree(theirs: Any, *arguments: Any, **options: Any) -> None:
    """SGLang would compile its own against FlashInfer's C++ headers, which neve's stand-in does not have."""
    from neve.compat import sgl_kernel

    sgl_kernel.tree_speculative_sampling_target_only(*arguments, **options)


def _mark_if_selected(arguments: Any) -> None:
    if fields := [name for name in _BACKEND_FIELDS if getattr(arguments, name, None) == "neve"]:
        check_version("sglang")
        for name in fields:
            setattr(arguments, name, "fa3")
        overrides = json.loads(arguments.json_model_override_args) | {_MARK: selected_parts()}
        arguments.json_model_override_args = json.dumps(overrides)


def _take_if_marked(scheduler: Any, server_args: Any, *others: Any, **options: Any) -> None:
    if parts := json.loads(server_args.json_model_override_args).get(_MARK):
        from neve.engines.sglang.scheduler import take

        take(parts, batch_invariant=bool(server_args.enable_deterministic_inference))
