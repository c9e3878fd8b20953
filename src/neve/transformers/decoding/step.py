"""Records a decoder's step once, and replays it for as long as the calls differ only in their tensors' values."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

import neve
from neve.runtime.graph import Graph
from neve.transformers.decoding import run_ahead
from neve.transformers.decoding.blocks import fused_twin
from neve.transformers.decoding.cache import StepCache
from neve.transformers.decoding.watch import Watch


class Call(NamedTuple):
    """A decoder's call with one new token for each request."""

    cache: Any
    cache_name: str
    mask: Tensor | None
    """`[batch, tokens so far]`, zero where a token is padding."""
    others: dict[str, Any]
    tokens: Tensor
    """The ids or the embeddings, which are among the others."""

    def describe(self) -> list[Any]:
        described = [(x.shape, x.dtype, x.device) if isinstance(x, Tensor) else x for x in self.others.values()]
        return [self.cache_name, *self.others, *described, torch.is_inference_mode_enabled()]


def find_padding(call: Call) -> Tensor | None:
    """How many first columns of each row the mask hides. None if it hides others too, which pages cannot express."""
    if call.mask is None:
        return torch.zeros(len(call.tokens), dtype=torch.int64, device=call.tokens.device)
    hidden = call.mask == 0
    padding = hidden.sum(1)
    is_left = torch.equal(hidden, torch.arange(hidden.shape[1], device=hidden.device) < padding[:, None])
    # Some models would count positions along the mask, which a step does not pass on.
    last = hidden[:, 0 if call.others.get("position_ids") is None else -1]
    return padding if is_left and not last.any() else None


class Step:
    """Raises an exception, with the cache's values unchanged, if the model does something that a graph cannot hold."""

    def __init__(self, decoder: Any, call: Call, padding: Tensor, watch: Watch) -> None:
        device = call.tokens.device
        self._cache, self._watch, self._description = StepCache(call.cache, padding), watch, call.describe()
        self._shown = torch.arange((self._cache.length or 0) + self._cache.room, device=device) >= padding[:, None]
        self._has_padding = call.mask is not None and bool(padding.any())
        self._inputs = {name: x.clone() for name, x in call.others.items() if isinstance(x, Tensor)}
        keywords = call.others | self._inputs | {call.cache_name: self._cache.stand_in}
        # The graph also reads the tensors that only the twin holds.
        self._twin = fused_twin(decoder, self._cache, torch.arange(len(padding), device=device, dtype=torch.int32))
        watch.start()
        twin, cache = self._twin, self._cache

        def run() -> Any:
            result = twin.forward(**keywords)
            if [name for name, x in result.items() if x is not cache.stand_in] != ["last_hidden_state"]:
                raise neve.UnsupportedError("it returns more than its last hidden state")
            cache.advance()
            return result

        self._replay, self.replays = record(run, cache, device), 0

    def takes(self, call: Call) -> bool:
        if not (call.describe() == self._description and self._cache.can_extend(call.cache)):
            return False
        # Reading the mask waits for the GPU. Two calls show how `generate` extends it.
        is_trusted = self.replays > 1 and call.cache in run_ahead.PRIVATE
        return self._watch.sees_no_change() and (is_trusted or self._is_padded_alike(call.mask))

    def run(self, call: Call) -> Any:
        for name, x in self._inputs.items():
            x.copy_(call.others[name])
        result = self._replay()
        self.replays += 1
        self._cache.show_step()
        fields = {name: call.cache if x is self._cache.stand_in else x.clone() for name, x in result.items()}
        return type(result)(**fields)

    def _is_padded_alike(self, mask: Tensor | None) -> bool:
        if self._cache.length is None:  # Recurrent layers do not look at the mask of a single token.
            return True
        if mask is None:
            return not self._has_padding
        if self._shown.dtype != mask.dtype:
            self._shown = self._shown.to(mask.dtype)
        return torch.equal(mask, self._shown[:, : self._cache.length + 1])


def record(run: Callable[[], Any], cache: StepCache, device: torch.device) -> Callable[[], Any]:
    """Returns what does the step. The CPU has no graphs, so there it is only tried, and the states are put back."""
    if device.type == "cuda":
        return Graph(run, device).replay
    states = [(x, x.clone()) for x in cache.changing_state()]
    try:
        run()
    finally:
        for x, before in states:
            x.copy_(before)
    return run
