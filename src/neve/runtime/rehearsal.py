"""Compiles all the kernels that a program needs at once, where it would meet them one by one."""

from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, wait

from neve.build.background import BACKGROUND, Background


def rehearse(program: Callable[[], object], on_progress: Callable[[int, int], None]) -> None:
    """Runs `program` until it lacks no kernel. An operator that lacks one gives zeros, so results must be thrown away.

    It runs again as each module is done, since a module's tiles decide which others its operator needs.
    `on_progress` is told how many modules are done, and how many are known to be needed.
    """
    background = Background()
    token = BACKGROUND.set(background)
    try:
        while True:
            background.awaited.clear()
            program()
            if builds := background.builds.values():
                on_progress(sum(build.done() for build in builds), len(builds))
            if not background.awaited:
                return
            for build in wait(background.awaited, return_when=FIRST_COMPLETED).done:
                build.result()
    finally:
        BACKGROUND.reset(token)
        background.pool.shutdown(cancel_futures=True)
