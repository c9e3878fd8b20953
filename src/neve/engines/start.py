"""An engine's start: the layers that neve has taken, and the kernels that they will need."""

import collections
import functools
import sys
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

import neve
from neve.build import job_limit
from neve.engines.selection import PARTS

_PAGE_SIZE = 16


class Start:
    """An engine would meet its kernels one by one, and wait for each compiler. Small calls here meet them at once."""

    def __init__(self) -> None:
        self._layers: collections.Counter[str] = collections.Counter()
        self._calls: dict[Hashable, Callable[[], object]] = {}

    def took(self, part: str) -> None:
        self._layers[part] += 1

    def will_call(self, key: Hashable, call: Callable[[], object]) -> None:
        """Calls with one key need the same kernels. Each is made on a thread of its own, and must change nothing."""
        self._calls.setdefault(key, call)

    def will_attend(self, q: Tensor, kv_heads: int, value_dim: int, cache_dtype: torch.dtype) -> None:
        """`q` is `[heads, head dim]`, like one token's queries."""
        for queries in (1, 256):
            attend = functools.partial(_attend, q.expand(queries, -1, -1), kv_heads, value_dim, cache_dtype)
            self.will_call(("attention", queries, q.dtype, q.shape[-1], value_dim, cache_dtype), attend)

    def will_attend_to_latents(self, q: Tensor) -> None:
        """`q` is `[heads, 576]`."""
        queries = q.expand(1, -1, -1).split(512, -1)
        caches, (table, lengths) = q.new_zeros(1, _PAGE_SIZE, q.shape[-1]).split(512, -1), _one_page(q.device)
        attend = functools.partial(neve.mla_attention, *queries, *caches, table, lengths, scale=1)
        # A few heads have a kernel of their own, but not in prompts or under `batch_invariant`.
        for invariant in (False, True):
            self.will_call(("latents", q.dtype, invariant), functools.partial(attend, batch_invariant=invariant))

    def finish(self) -> None:
        """Compiles what is missing, and says what neve serves."""
        calls, self._calls = self._calls.values(), {}
        with ThreadPoolExecutor(job_limit()) as pool:
            list(pool.map(torch.inference_mode()(lambda call: call()), calls))
        served = ", ".join(f"{part} ({self._layers[part]})" for part in PARTS if self._layers[part])
        print(f"neve {neve.__version__} serves these layers: {served or 'none'}", file=sys.stderr, flush=True)
        self._layers.clear()


def _one_page(device: torch.device) -> tuple[Tensor, Tensor]:
    length = torch.ones(1, dtype=torch.int32, device=device)
    return length[None] - 1, length


def _attend(q: Tensor, kv_heads: int, value_dim: int, cache_dtype: torch.dtype) -> None:
    k, v = (q.new_zeros(1, _PAGE_SIZE, kv_heads, width).to(cache_dtype) for width in (q.shape[-1], value_dim))
    offsets = torch.tensor([0, len(q)], dtype=torch.int32, device=q.device)
    neve.paged_attention(q.contiguous(), k, v, *_one_page(q.device), q_offsets=offsets, max_q_len=len(q))


START = Start()
