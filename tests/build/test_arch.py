import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from neve import UnsupportedError
from neve.build import target
from neve.build.arch import parse_archs, parse_target
from neve.build.driver import current_gpu
from neve.build.target import choose_target


@pytest.mark.parametrize(
    ("spellings", "expected"),
    [
        (["9.0", "9.0a", "90a", "90", "sm_90a", "SM90", " Hopper\n", "90-real", "9.0;9.0a"], "9.0a"),
        (["8.0;9.0a", "8.0 9.0a", "8.0,9.0", "9.0, 8.0", "80;90;", ["9.0", "8.0"]], "8.0 9.0a"),
        (["8.6+PTX", "8.6+ptx", "compute_86", "86-virtual", "8.6 8.6+PTX"], "8.6+PTX"),
        (["9.0+PTX"], "9.0+PTX 9.0a"),
        (["12.1a 10.0f 9.0 7.0", "70;sm_90;100f;121a"], "7.0 9.0a 10.0f 12.1a"),
        (["Ampere+PTX"], "8.0 8.6+PTX"),
        (["", " ; ", []], ""),
    ],
)
def test_equivalent_spellings_give_one_sorted_list(spellings, expected):
    for spelling in spellings:
        assert " ".join(map(str, parse_archs(spelling))) == expected


@pytest.mark.parametrize("junk", ["9.x", "9", "9.0b", "9.00", "sm_", "8.0+", "-8.0", "8..0", "$(true)", "hopper+x"])
def test_junk_is_refused_by_name(junk):
    with pytest.raises(ValueError, match="is not a GPU architecture") as error:
        parse_archs(f"8.0 {junk}")
    assert repr(junk) in str(error.value)


@settings(database=None, derandomize=True)
@given(st.lists(st.from_regex(r"(sm_)?(8|9|10|12)\.?[0-9][af]?(\+PTX)?", fullmatch=True)))
def test_a_list_survives_printing_and_reordering(entries):
    archs = parse_archs(";".join(entries))
    assert parse_archs(map(str, archs)) == archs == parse_archs(reversed(entries))


@pytest.mark.parametrize(
    ("gpu", "environment", "expected"),
    [
        ((9, 0), {}, "sm_90a"),
        ((8, 6), {}, "sm_86"),
        ((12, 0), {}, "sm_120"),
        ((7, 5), {}, "sm_75"),
        ((9, 0), {"NEVE_TIER": "turing"}, "sm_90 from compute_75"),
        ((9, 0), {"NEVE_TIER": "blackwell"}, "sm_90 as sm_100"),
        ((10, 3), {"NEVE_TIER": "blackwell"}, "sm_103"),
        ((10, 0), {"NEVE_TIER": "blackwell-rtx"}, "sm_100 as sm_120"),
        ((12, 0), {"NEVE_TIER": "portable"}, "sm_120 from compute_80"),
        ((9, 0), {"NEVE_TIER": " Portable"}, "sm_90 from compute_80"),
        ((9, 0), {"NEVE_TIER": "hopper"}, "sm_90a"),
        ((8, 9), {"NEVE_ARCHS": "8.0;9.0"}, "sm_80"),
        ((9, 0), {"NEVE_ARCHS": "9.0+PTX"}, "sm_90a"),
        ((10, 0), {"NEVE_ARCHS": "9.0+PTX"}, "sm_90+PTX"),
        ((9, 0), {"TORCH_CUDA_ARCH_LIST": "7.5"}, "sm_90a"),
        (None, {"TORCH_CUDA_ARCH_LIST": "8.6 8.0"}, "sm_86"),
        (None, {"TORCH_CUDA_ARCH_LIST": "8.6", "NEVE_ARCHS": "8.9"}, "sm_89"),
        (None, {"TORCH_CUDA_ARCH_LIST": "", "NEVE_ARCHS": ""}, "sm_90a"),
    ],
)
def test_the_target_follows_the_gpu_and_the_environment(gpu, environment, expected, monkeypatch):
    monkeypatch.setattr(target, "packaged", {"archs": ["8.0", "9.0", "12.0"]}.get)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    assert str(choose_target(gpu)) == expected
    assert parse_target(expected) == choose_target(gpu) or "PTX" in expected


@pytest.mark.parametrize(
    ("name", "tier"),
    [
        *((name, "portable") for name in ("8.0", "8.9", "10.0+PTX", "sm_90 from compute_80")),
        *((name, "blackwell") for name in ("10.0", "10.3a", "11.0", "sm_90 as sm_100")),
        *((name, "blackwell-rtx") for name in ("12.0", "12.1", "sm_90 as sm_120")),
        *((name, "turing") for name in ("7.5", "7.5+PTX", "sm_90 from compute_75")),
        ("9.0", "hopper"),
    ],
)
def test_each_target_has_its_tier(name, tier):
    assert parse_target(name).tier.name == tier


@pytest.mark.parametrize(
    ("built", "wanted", "serves"),
    [
        ("8.0", "8.9", True),
        ("10.0", "10.3", True),
        ("8.0+PTX", "12.0", True),
        ("10.0", "12.0", False),
        ("8.0+PTX", "9.0", False),
        ("7.5+PTX", "8.0", False),
        ("8.0+PTX", "sm_90 as sm_100", False),
    ],
)
def test_a_module_serves_only_where_its_steps_fit(built, wanted, serves):
    assert parse_target(built).serves(parse_target(wanted)) == serves


@pytest.mark.parametrize(
    ("gpu", "environment", "allowed", "error", "message"),
    [
        ((7, 0), {}, None, UnsupportedError, "capability 7.0; neve needs 7.5"),
        ((7, 5), {"NEVE_TIER": "portable"}, None, UnsupportedError, "portable, whose kernels cannot run on 7.5"),
        ((8, 9), {"NEVE_TIER": "blackwell-rtx"}, None, UnsupportedError, "cannot run on 8.9"),
        ((12, 0), {"NEVE_TIER": "blackwell"}, None, UnsupportedError, "cannot run on 12.0"),
        ((9, 0), {"NEVE_ARCHS": "8.0"}, None, UnsupportedError, "NEVE_ARCHS has no entry that runs on this GPU"),
        (None, {"NEVE_ARCHS": "7.0"}, None, UnsupportedError, "NEVE_ARCHS lists 7.0"),
        (None, {"NEVE_ARCHS": "9.x"}, None, ValueError, "NEVE_ARCHS: '9.x'"),
        ((9, 0), {"NEVE_TIER": "fast"}, None, ValueError, "NEVE_TIER is 'fast'"),
        ((8, 0), {"NEVE_TIER": "hopper"}, None, UnsupportedError, "NEVE_TIER is hopper"),
        ((8, 0), {}, "9.0a", UnsupportedError, "is for 9.0a only"),
        ((9, 0), {"NEVE_TIER": "portable"}, "9.0a", UnsupportedError, "is for 9.0a only"),
    ],
)
def test_an_impossible_target_is_explained(gpu, environment, allowed, error, message, monkeypatch):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(error, match=message):
        choose_target(gpu, allowed and parse_archs(allowed))


def test_an_entry_that_is_too_old_is_not_dropped_in_silence(monkeypatch):
    monkeypatch.setenv("NEVE_ARCHS", "7.0 9.0")
    with pytest.warns(UserWarning, match="lists 7.0"):
        assert str(choose_target(None)) == "sm_90a"


def test_the_portable_tier_compiles_amperes_code_for_the_gpu(monkeypatch):
    monkeypatch.setenv("NEVE_TIER", "portable")
    assert choose_target((9, 0)).flags == ("-gencode=arch=compute_80,code=sm_90", "-DNEVE_ARCH=80", "-DNEVE_HOPPER=0")


@pytest.mark.gpu
def test_the_driver_reports_what_torch_does():
    import torch

    assert current_gpu() == torch.cuda.get_device_capability()
