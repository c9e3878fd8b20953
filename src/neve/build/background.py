"""Compiles modules in the background, for a caller that can go on without them."""

from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar
from typing import Any, NoReturn

from neve.build import cache
from neve.build.jobs import job_limit
from neve.build.recipe import Recipe
from neve.build.toolchain import Toolchain


class NotReady(Exception):
    """A module is being compiled. Whoever catches this on its way may leave a stand-in for its own result."""

    stand_in: Any = None


class Background:
    def __init__(self) -> None:
        self.pool = ThreadPoolExecutor(job_limit())
        self.builds: dict[Recipe, Future[None]] = {}
        self.awaited: set[Future[None]] = set()

    def compile(self, recipe: Recipe, toolchain: Toolchain) -> NoReturn:
        self.builds[recipe] = self.pool.submit(_fill_cache, recipe, toolchain)
        self.awaited.add(self.builds[recipe])
        raise NotReady

    def check_ready(self, recipe: Recipe) -> None:
        if (build := self.builds.get(recipe)) is None:
            return
        if not build.done():
            self.awaited.add(build)
            raise NotReady
        build.result()


BACKGROUND: ContextVar[Background | None] = ContextVar("BACKGROUND", default=None)
"""While it is set, loading a module that is in no bundle and not in the cache raises `NotReady`."""


def _fill_cache(recipe: Recipe, toolchain: Toolchain) -> None:
    with cache.obtain(recipe, toolchain, quiet=True):
        pass
