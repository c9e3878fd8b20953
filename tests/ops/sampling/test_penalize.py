"""Penalties, against transformers' logits processors and worked values."""

import collections

import pytest
import torch

import neve
from tests.support.accuracy import assert_within_bound
from tests.support.memory import Embedded
from tests.support.products import on
from tests.support.rows import every_dtype

pytestmark = pytest.mark.curated
INF = torch.inf


def penalized(device, logits, tokens, lens, **options):
    embedded = Embedded(logits.to(device), margin=3)
    neve.penalize_(embedded.view, *on(device, (torch.as_tensor(tokens), torch.as_tensor(lens))), **on(device, options))
    embedded.assert_guards_intact()
    return embedded.view.cpu()


def test_the_repetition_penalty_and_the_bias_are_transformers(device):
    transformers = pytest.importorskip("transformers")
    logits, tokens = torch.randn(3, 20000), torch.randint(20000, (3, 3000))
    biases = {tokens[0, 5].item(): -2.5, 19999: 4.0}
    biased = transformers.SequenceBiasLogitsProcessor({(token,): bias for token, bias in biases.items()})(
        tokens, logits
    )
    expected = transformers.RepetitionPenaltyLogitsProcessor(1.3)(tokens, biased)
    sparse = {"bias_tokens": torch.tensor([[*biases]] * 3), "bias": torch.tensor([[*biases.values()]] * 3)}
    result = penalized(
        device, logits, tokens, [3000] * 3, prompt_lens=torch.tensor([0, 7, 3000]), repetition=1.3, **sparse
    )
    torch.testing.assert_close(result, expected, rtol=2e-7, atol=0)


def test_worked_values(device):
    logits, tokens = torch.tensor([[4.0, -4, 4, 4, 4, -INF]]), [[0, 1, 2, 2, 3, -1, 6, 5, 3, 3, 4]]
    options = {"prompt_lens": torch.tensor([3]), "repetition": 2.0, "frequency": 0.25, "presence": 1.0}
    assert penalized(device, logits, tokens, [10], **options).tolist() == [[2, -8, 0.75, 0.25, 4, -INF]]


def test_the_last_bias_of_a_token_counts_and_a_mask_outlasts_the_cap(device):
    sparse = {"bias_tokens": torch.tensor([[1, 3, 1, -1, 1, 0]]), "bias": torch.tensor([[1.0, 2, 3, 4, 5, -INF]])}
    no_tokens = torch.zeros(1, 0, dtype=torch.int32)
    result = penalized(device, torch.tensor([[0.0, 900, -INF]]), no_tokens, [0], softcap=30.0, **sparse)
    assert result.tolist() == [[-INF, 35, -INF]]


@every_dtype
@pytest.mark.parametrize(("vocabulary", "length"), [(1, 9), (8193, 700), (262144, 5000), (50, 70000)])
def test_settings_for_each_row(device, dtype, vocabulary, length):
    logits, tokens = (8 * torch.randn(4, vocabulary)).to(dtype), torch.randint(vocabulary, (4, length))
    lens, prompt_lens = [length, length // 2, 0, length], torch.tensor([0, length // 3, 0, 2])
    repetition, frequency, presence = torch.tensor([[1.2, 0.8, 2, 1], [0.01, -0.02, 1, 0], [0.5, 0, 1, 0]])

    def by_formula(dtype):
        values = 20 * torch.tanh(logits.to(dtype) / 20)
        for row, history in enumerate(tokens.tolist()):
            seen, counts = [*set(history[: lens[row]])], collections.Counter(history[prompt_lens[row] : lens[row]])
            own, factor = values[row, seen], repetition[row].to(dtype)
            values[row, seen] = torch.where(own > 0, own / factor, own * factor)
            values[row, [*counts]] -= torch.tensor([*counts.values()]).to(dtype) * frequency[row] + presence[row]
        return values

    options = {"repetition": repetition, "frequency": frequency, "presence": presence, "prompt_lens": prompt_lens}
    result = penalized(device, logits, tokens, lens, softcap=20.0, **options)
    assert_within_bound(result, by_formula(torch.float64), by_formula(dtype))


def test_what_is_refused():
    logits, tokens, lens = torch.zeros(2, 9), torch.zeros(2, 4, dtype=torch.int32), torch.zeros(2, dtype=torch.int32)
    for message, options in (
        ("repetition must be finite in float32 and at least", {"repetition": 0.0}),
        ("frequency must be finite", {"frequency": torch.nan}),
        ("softcap must be finite in float32 and at least", {"softcap": -1.0}),
        (r"presence must have shape \[2\]", {"presence": torch.zeros(3)}),
        ("bias and bias_tokens must be given together", {"bias_tokens": tokens}),
    ):
        with pytest.raises(ValueError, match=message):
            neve.penalize_(logits, tokens, lens, **options)
