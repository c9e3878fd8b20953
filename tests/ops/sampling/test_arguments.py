import numpy as np
import pytest
import torch

import neve
from tests.support.memory import assert_same_bits
from tests.support.sampling import noise

SEED = torch.arange(4)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"temperature": -1}, ValueError, "temperature must be finite in float32 and at least 0"),
        ({"temperature": torch.ones(3)}, ValueError, r"temperature must have shape \[4\]"),
        ({"top_k": 2.5}, TypeError, "top_k must be an integer"),
        ({"top_k": torch.ones(4)}, TypeError, "top_k must be int32 or int64"),
        ({"top_p": 90}, ValueError, "top_p must be from 0 to 1, not 90"),
        ({"top_p": float("nan")}, ValueError, "top_p must be finite"),
        ({"min_p": [0.1] * 4}, TypeError, "min_p must be a number"),
        ({"order": "top_p_first"}, ValueError, "order must be one of"),
        ({"seed": SEED}, ValueError, "seed needs position"),
        ({"seed": SEED, "position": 1.0}, TypeError, "position must be an integer"),
        ({"seed": 7}, TypeError, "seed must be a tensor"),
        ({"seed": SEED[:1], "position": 0}, ValueError, r"seed must have shape \[4\]"),
        ({"position": SEED}, ValueError, "position .* needs seed"),
        ({"seed": SEED, "generator": torch.Generator()}, ValueError, "seed and generator"),
        ({"generator": 7}, TypeError, "generator must be a torch.Generator"),
        ({"out": torch.empty(4)}, TypeError, "out must be int32 or int64"),
    ],
)
def test_a_bad_option_is_named(options, error, message):
    with pytest.raises(error, match=message):
        neve.sample(torch.zeros(4, 9), **options)


def test_limits_can_be_asked_about_on_meta_tensors():
    assert neve.sample(torch.empty(3, 2**23, device="meta")).shape == (3,)
    with pytest.raises(neve.UnsupportedError, match="vocabulary of logits is 8388609"):
        neve.sample(torch.empty(3, 2**23 + 1, device="meta"))
    with pytest.raises(neve.UnsupportedError, match="logits is float64"):
        neve.sampling_probs(torch.empty(3, 9, dtype=torch.float64, device="meta"))
    with pytest.raises(ValueError, match="at least one token"):
        neve.sample(torch.empty(3, 0))


def test_spellings_of_a_setting_agree(device):
    logits, seed = noise(4, 300).to(device), SEED.to(device)
    numbers = {"temperature": 2, "top_k": 20, "top_p": 0.75, "min_p": 0.5}
    expected = neve.sample(logits, **numbers, seed=seed, position=0, return_logprob=True)
    floats = {**numbers, "temperature": 2.0}
    for spell in (
        lambda x: np.array(x)[()],
        lambda x: torch.tensor(x, device=device),
        lambda x: torch.full((4,), x, dtype=torch.bfloat16 if isinstance(x, float) else torch.int32, device=device),
    ):
        options = {name: spell(x) for name, x in floats.items()}
        assert_same_bits(neve.sample(logits, **options, seed=seed, position=0, return_logprob=True), expected)
    for off in (None, 0, -1, 300, 10**30):
        assert_same_bits(neve.sampling_probs(logits, top_k=off), neve.sampling_probs(logits, top_p=1, min_p=0))


@pytest.mark.no_memcheck
def test_settings_that_change_with_each_call_compile_once(device):
    torch.compiler.reset()
    logits, compiled = (
        torch.randn(4, 500, device=device),
        torch.compile(neve.sampling_probs, fullgraph=True, dynamic=True),
    )
    for step in range(12):
        settings = {"temperature": 0.6 + step / 20, "top_p": 0.3 + step / 20, "top_k": 40 + step}
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            assert torch.equal(compiled(logits, **settings), neve.sampling_probs(logits, **settings))
