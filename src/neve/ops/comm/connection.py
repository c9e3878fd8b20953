"""Maps every rank's window into every process, or agrees that this cannot be done."""

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from neve.ops.comm import messages, peer_memory
from neve.ops.comm.roll_call import RollCall
from neve.ops.comm.window import Window, load_kernels


def host_id() -> str:
    """The same in all the containers of a machine, unlike its name."""
    return Path("/proc/sys/kernel/random/boot_id").read_text()


class _Refused(Exception):
    """Raised on every rank alike."""


class Connection:
    """Has a `window`, or else an `obstacle`, which is the same text on every rank."""

    def __init__(self, roll: RollCall, rank: int, max_bytes: int, timeout: float) -> None:
        self._roll, self._rank = roll, rank
        self._own: int | None = None
        self._attached: list[int] = []
        self.window: Window | None = None
        self.obstacle: str | None = None
        members = roll.hold("make its communicator", [max_bytes, host_id(), torch.cuda.is_available()])
        limits, hosts, gpus = zip(*members, strict=True)
        if len(set(limits)) > 1:
            raise ValueError(f"max_bytes must be the same on every rank, not {list(limits)}")
        try:
            if not 2 <= len(members) <= messages.MOST_RANKS:
                raise _Refused(f"the kernels take 2 to {messages.MOST_RANKS} ranks, not {len(members)}")
            if len(set(hosts)) > 1:
                raise _Refused("the ranks are on several hosts")
            if not all(gpus):
                raise _Refused(f"rank {gpus.index(False)} has no GPU")
            self._connect(max_bytes, timeout)
        except _Refused as refusal:
            self.obstacle = str(refusal)
            self.close(timeout, together=True)
        except BaseException:
            self.close(timeout, together=False)
            raise

    def close(self, timeout: float, *, together: bool) -> None:
        """Peers should unmap a window before it is freed, but none that is missing is waited for beyond the timeout."""
        window, self.window = self.window, None
        if window:
            window.retire()
        with torch.cuda.device(window.device if window else None) if self._own else contextlib.nullcontext():
            while self._attached:
                peer_memory.detach(self._attached.pop())
            if together:
                with contextlib.suppress(TimeoutError, RuntimeError):  # The store may have left with its rank.
                    self._roll.hold("close", timeout=timeout)
            if self._own:
                peer_memory.free(self._own)
                self._own = None

    def _connect(self, max_bytes: int, timeout: float) -> None:
        def offer() -> str:
            load_kernels()
            self._own = peer_memory.allocate(messages.window_bytes(max_bytes))
            return peer_memory.export(self._own)

        def attach() -> None:
            for exported in (*offers[: self._rank], *offers[self._rank + 1 :]):
                self._attached.append(peer_memory.attach(exported))
            addresses = [*self._attached[: self._rank], self._own or 0, *self._attached[self._rank :]]
            self.window = Window(addresses, self._rank, max_bytes, timeout)

        def try_it() -> None:
            """Some machines map a peer's memory, and lose what is written there."""
            assert self.window
            ones = torch.ones(4, dtype=torch.float32, device="cuda")
            if self.window.all_reduce(ones, ones) and ones.tolist() != [len(offers)] * 4:
                raise RuntimeError("a trial sum did not arrive")

        offers = self._agree("share its memory", offer)
        self._agree("map its peers' memory", attach)
        self._agree("reach its peers", try_it)

    def _agree(self, topic: str, step: Callable[[], Any]) -> list[Any]:
        """Every rank's result, unless the step fails on any."""
        try:
            answer = {"result": step()}
        except RuntimeError as error:
            answer = {"error": str(error)}
        answers = self._roll.hold(topic, answer)
        for rank, reply in enumerate(answers):
            if "error" in reply:
                raise _Refused(f"rank {rank} could not {topic}: {reply['error']}")
        return [reply["result"] for reply in answers]
