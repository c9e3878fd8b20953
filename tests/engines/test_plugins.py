from pathlib import Path

import pytest

from neve.engines.selection import SUPPORTED_VERSIONS, selected_parts


@pytest.mark.engines
@pytest.mark.parametrize(
    ("engine", "version"), [(engine, version) for engine, known in SUPPORTED_VERSIONS.items() for version in known]
)
def test_an_engine_imports_and_takes_the_plugin_only_when_asked(run_in, engine, version):
    program = Path(__file__).with_name("select_plugin.py")
    assert "The plugin was selected." in run_in(f"{engine}-{version}", program, engine, under_neve_run=True)


@pytest.mark.parametrize("setting", ["experts,all_reduce", " All-Reduce, experts ,", "attention experts all_reduce"])
def test_the_parts_in_any_spelling(monkeypatch, setting):
    monkeypatch.setenv("NEVE_PARTS", setting)
    assert selected_parts() == ("attention", "experts", "all_reduce")


def test_an_unknown_part_is_named(monkeypatch):
    monkeypatch.setenv("NEVE_PARTS", "linear,moe")
    with pytest.raises(ValueError, match="names 'moe': the parts are attention, linear, experts"):
        selected_parts()
