"""Each family generates as it does eagerly, once it is accelerated."""

import pytest
import torch

import neve
from tests.support.decoding import counted_operators, counted_steps, decoded_logits

transformers = pytest.importorskip("transformers")

from tests.support import tiny_models  # noqa: E402
from tests.transformers import families  # noqa: E402

pytestmark = [pytest.mark.no_memcheck, pytest.mark.filterwarnings("ignore")]
PROMPT, STEPS, PADDING = 21, 10, [0, 17, 3]


@pytest.mark.parametrize("model_type", families.FAMILIES)
def test_a_padded_batch_gets_eagers_logits(model_type, device):
    family, tokens = families.FAMILIES[model_type], torch.randint(5, 200, (3, PROMPT + 1 + STEPS))
    eager, ours = (families.build(model_type, chooses_experts=device == "cpu") for _ in range(2))
    exact = decoded_logits(eager, tokens, PROMPT, PADDING)
    neve.transformers.accelerate(ours if device == "cpu" else families.in_bfloat16(ours, device))
    with counted_steps() as steps, counted_operators() as operators:
        errors = (decoded_logits(ours, tokens, PROMPT, PADDING) - exact).abs()
    assert steps == ({"recorded": 1, "replayed": STEPS} if family.is_recorded else {})
    assert not set(family.operators.split()) - set(operators)
    if device == "cpu":
        assert errors.max() <= 1e-4 * exact.abs().max()
        return
    plain = (decoded_logits(families.in_bfloat16(eager, device), tokens, PROMPT, PADDING) - exact).abs()
    # A single request takes other kernels for its experts.
    alone = (decoded_logits(ours, tokens[:1], PROMPT) - exact[:1]).abs()
    assert torch.cat([errors, alone]).mean((1, 2)).max() <= 2 * plain.mean((1, 2)).max() < exact.std() / 2


@pytest.mark.parametrize("model_type", ["bert", "whisper", "vit"])
@torch.no_grad()
def test_encoders_get_eagers_results(model_type, device):
    config, ids = tiny_models.tiny_config(model_type), torch.randint(5, 200, (2, 24))
    inputs = {
        "bert": lambda: {"input_ids": ids},
        "vit": lambda: {"pixel_values": torch.randn(2, 3, 32, 32)},
        "whisper": lambda: {"input_features": torch.randn(2, 80, 3000), "decoder_input_ids": ids},
    }[model_type]()
    exact = (model := tiny_models.build(config, "eager"))(**inputs)[0]
    inputs = {name: x.to(device, torch.bfloat16 if x.is_floating_point() else None) for name, x in inputs.items()}
    plain = model.to(device, torch.bfloat16)(**inputs)[0].cpu()
    report = neve.transformers.accelerate(model)
    with counted_operators() as operators:
        result = model(**inputs)[0].cpu()
    assert operators["attention"] == list(report.taken.values()).count("attention") >= 4
    assert (result - exact).abs().mean() <= 2 * (plain - exact).abs().mean()
