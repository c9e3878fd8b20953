"""Small messages through a process group's store, where a wait can end, and can say who is missing."""

import contextlib
import json
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch.distributed as dist


def name_ranks(ranks: Sequence[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}"


class RollCall:
    def __init__(self, group: dist.ProcessGroup) -> None:
        self._store: Any = group.get_group_store()
        self._rank, self._ranks = group.rank(), group.size()
        # Ranks make their communicators in the same order.
        self._prefix = f"neve/{self._store.add(f'neve/made-by-{self._rank}', 1)}"

    def hold(self, topic: str, answer: Any = None, timeout: float | None = None) -> list[Any]:
        """Every rank's answer. The timeout is the process group's unless one is given."""
        keys = [f"{self._prefix}/{topic}/{rank}" for rank in range(self._ranks)]
        patience = self._store.timeout if timeout is None else timedelta(seconds=min(timeout, 1e6))
        self._store.set(keys[self._rank], json.dumps(answer))
        with contextlib.suppress(RuntimeError):
            self._store.wait(keys, patience)
        if missing := [rank for rank, key in enumerate(keys) if not self._store.check([key])]:
            raise TimeoutError(f"{name_ranks(missing)} did not {topic} within {patience.total_seconds():g} s")
        return [json.loads(self._store.get(key)) for key in keys]
