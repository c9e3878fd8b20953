"""Every architecture that a tiny configuration can build gives eager's results on neve, or is refused at load."""

import inspect

import pytest
import torch

import neve

transformers = pytest.importorskip("transformers")

from tests.support import tiny_models  # noqa: E402

pytestmark = [pytest.mark.model, pytest.mark.filterwarnings("ignore")]

MODEL_TYPES = sorted(transformers.models.auto.modeling_auto.MODEL_MAPPING_NAMES)
# The sweep would prove little if these were skipped.
MUST_BUILD = ("bert", "bloom", "deepseek_v3", "gemma2", "llama", "longformer", "mpnet", "mpt", "t5", "vit", "xglm")
TOKENS = 24


def draw_inputs(model):
    """For each case, the model's arguments and which of its first result's rows are no padding."""
    if model.main_input_name == "pixel_values":
        size = model.config.image_size
        return {"plain": ({"pixel_values": torch.randn(2, model.config.num_channels, size, size)}, ...)}
    ids, lengths = torch.randint(5, 200, (2, TOKENS)), torch.tensor([[TOKENS], [TOKENS - 9]])
    right = torch.arange(TOKENS) < lengths
    shared = {"input_ids": ids}
    if "decoder_input_ids" in inspect.signature(model.forward).parameters:
        shared["decoder_input_ids"] = ids.flip(0)
    padded = {"right": right, "left": right.flip(1)}
    return {"plain": (shared, ...)} | {
        side: (shared | {"attention_mask": shown.long()}, shown) for side, shown in padded.items()
    }


def run(model, arguments, rows):
    torch.manual_seed(0)
    result = model(**arguments)[0]
    return result[rows] if rows is not ... and result.shape[:2] == rows.shape else result


@pytest.mark.parametrize("model_type", MODEL_TYPES)
@torch.no_grad()
def test_it_gives_eagers_results_or_is_refused_at_load(model_type):
    neve.transformers.register()
    try:
        config = tiny_models.tiny_config(model_type)
        eager = tiny_models.build(config, "eager")
        cases = draw_inputs(eager)
        expected = {name: run(eager, *case) for name, case in cases.items()}
    except Exception:
        if model_type in MUST_BUILD:
            raise
        pytest.skip("no tiny configuration runs with eager attention")
    try:
        ours = tiny_models.build(config, "neve")
    except neve.UnsupportedError:
        assert model_type not in MUST_BUILD
        return
    for name, case in cases.items():
        tolerance = 1e-3 * expected[name].nan_to_num().abs().max().item()
        torch.testing.assert_close(run(ours, *case), expected[name], atol=tolerance, rtol=0, equal_nan=True, msg=None)
