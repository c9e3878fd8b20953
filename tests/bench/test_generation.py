import pytest
import torch

from neve.bench import generation
from neve.bench.engine_cases import EngineCase
from tests.support.decoding import counted_operators

pytest.importorskip("transformers")


@pytest.mark.parametrize("name", generation.CONFIGS)
def test_both_sides_share_their_weights_and_only_one_runs_on_neve(name):
    sizes = {"num_hidden_layers": 4, "hidden_size": 64, "intermediate_size": 64, "moe_intermediate_size": 32}
    ours, stock = generation.build_models(generation.CONFIGS[name] | sizes, "cpu")
    assert all(a is b for a, b in zip(ours.parameters(), stock.parameters(), strict=True))
    for implementation, call in generation.warm_calls(EngineCase(name, 2, 3, 2), ours, stock, True).items():
        with counted_operators() as operators:
            assert call(torch.ones(2, 3, dtype=torch.long)).shape == (2, 5)
        assert bool(operators) == (implementation == "neve")
