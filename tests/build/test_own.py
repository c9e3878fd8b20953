"""Which of neve's own variants each GPU gets."""

import pytest
import torch

import neve
from neve.build.arch import parse_archs, parse_target
from neve.build.selection import recipes_for
from neve.runtime import tensors
from tests.support.gpus import T4
from tests.support.kernels import VARIANTS


def built(archs, beside=""):
    return {str(recipe) for recipe in recipes_for(VARIANTS, parse_archs(archs), lambda _: None, parse_archs(beside))}


def test_ada_gets_modules_of_its_own_only_for_fp8():
    added = built("8.0 8.6 8.9") - built("8.0")
    assert added == built("8.9", beside="8.0") and added < built("8.9")
    assert "linear[x_type=float8_e4m3fn, w_type=float8_e4m3fn, scale_span=0] for sm_89" in added
    assert "quantize[dtype=bfloat16] for sm_89" in added
    assert not [name for name in added if name.startswith(("sample", "attention_backward", "linear[x_type=int8"))]
    assert built("10.0 10.3") == built("10.0") and len(built("10.0 12.0")) == 2 * len(built("8.0"))


def test_ptx_is_never_left_out():
    assert len(built("8.0 8.6+PTX")) == 2 * len(built("8.0"))


def test_turing_lacks_only_products_in_bfloat16_and_the_widest_indexer():
    lacking = {name.removesuffix(" for sm_80") for name in built("8.0")} - {
        name.removesuffix(" for sm_75") for name in built("7.5")
    }
    assert {name for name in lacking if "bfloat16" not in name} == {"index_scores[dtype=float16, head_dim=256]"}
    assert "rms_norm[dtype=bfloat16, extras=0, quantized=0]" not in lacking


def test_a_build_for_turing_says_what_it_leaves_out():
    recipes_for(VARIANTS, [parse_target("7.5").arch], (told := []).append)
    assert any(line.startswith("linear is only partly built for 7.5: ") for line in told)
    assert any(line.startswith("streamed_linear is not built for 7.5: ") for line in told)


def test_turing_refuses_a_call_by_name_before_it_compiles(patch_steps, monkeypatch):
    monkeypatch.setenv("NEVE_JIT", "0")
    patch_steps(tensors, "find_gpu", lambda _: T4)
    with pytest.raises(neve.UnsupportedError, match=r"prefill_attention.* on Turing .*no bfloat16, so use float16"):
        neve.attention(*torch.ones(3, 1, 300, 2, 128, dtype=torch.bfloat16))
