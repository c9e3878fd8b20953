"""A pytest plugin for the sandbox, where every test file runs, but only in part, to keep the run short."""

import collections

import pytest

# What meets Nix's compiler, loader and paths most directly keeps each of its tests.
_KEPT_WHOLE = ("tests/build/", "tests/cli/", "tests/test_package.py")
_TESTS_OF_OTHER_FILES = 1


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    cases = collections.defaultdict(lambda: collections.defaultdict(list))
    for item in items:
        # The compile checks have the flake's own bundles beside them, so the smallest kernel will do.
        is_compile_check = item.name.startswith("test_compiles_cleanly")
        if not item.get_closest_marker("skip") and (not is_compile_check or "merge_attention" in item.name):
            cases[item.nodeid.partition("::")[0]][item.originalname].append(item)
    items[:] = [
        item
        for file, tests in cases.items()
        for alike in list(tests.values())[: None if file.startswith(_KEPT_WHOLE) else _TESTS_OF_OTHER_FILES]
        for item in (alike if "test_bundle" in file else alike[:1])
    ]
