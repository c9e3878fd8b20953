"""The likeliest tokens, against torch's `log_softmax` and `topk` in float64."""

import pytest
import torch

import neve
from tests.support.memory import Embedded, poisoned_allocations
from tests.support.rows import every_dtype
from tests.support.sampling import kept_ids

pytestmark = pytest.mark.curated
INF = torch.inf


def top(device, logits, n, tokens=None):
    with poisoned_allocations():
        results = neve.top_logprobs(logits.to(device), n, tokens=None if tokens is None else tokens.to(device))
    return [result.cpu() for result in results]


@every_dtype
@pytest.mark.parametrize(("vocabulary", "n"), [(1, 1), (20, 20), (129, 5), (50257, 512), (262144, 20)])
def test_the_likeliest_and_the_named_tokens(device, dtype, vocabulary, n):
    logits = (torch.randn(3, vocabulary) * torch.tensor([[0.01], [3], [20]])).to(dtype)
    tokens, exact = torch.randint(vocabulary, (3, 600)), logits.double().log_softmax(-1)
    logprobs, ids, named = top(device, Embedded(logits.to(device), margin=4).view, n, tokens)
    assert ids.tolist() == [kept_ids(row, top_k=n).tolist() for row in logits]
    for ours, expected in ((logprobs, exact.topk(n).values), (named, exact.gather(1, tokens))):
        torch.testing.assert_close(ours, expected.float(), rtol=3e-7, atol=2e-6)


def test_equal_tokens_come_in_the_order_of_their_ids(device):
    logprobs, ids = top(device, torch.zeros(1, 2**15), 300)
    assert ids.tolist() == [[*range(300)]]
    torch.testing.assert_close(logprobs, torch.full((1, 300), 2.0**-15).log())


def test_a_greedy_draw_has_the_probability_that_the_model_gave_it(device):
    logits = torch.tensor([[1.0, 3, 4]]).log().to(device)
    logprobs, ids, of_drawn = top(device, logits, 0, neve.sample(logits, temperature=0))
    assert logprobs.shape == ids.shape == (1, 0) and of_drawn.exp().tolist() == pytest.approx([0.5])


def test_rows_with_too_few_tokens_or_none(device):
    logits = torch.tensor([[-INF, 0, -INF, 0], [0, torch.nan, 0, 0], [-INF] * 4, [0, INF, 0, -INF]])
    logprobs, ids, named = top(device, logits, 3, torch.tensor([4, 0, 0, 1]))
    assert ids.tolist() == [[1, 3, -1], [-1] * 3, [-1] * 3, [1, 0, 2]]
    expected = torch.tensor([[0.5, 0.5, 0, 0], [torch.nan] * 4, [torch.nan] * 4, [1, 0, 0, 1]])
    torch.testing.assert_close(torch.cat([logprobs, named[:, None]], 1).exp(), expected, equal_nan=True)


def test_what_is_refused():
    logits = torch.zeros(2, 600, device="meta")
    for error, message, n, tokens in (
        (ValueError, "n must be from 0 to the vocabulary of logits, 600, not 601", 601, None),
        (neve.UnsupportedError, "n is 513; on a GPU it must be at most 512", 513, None),
        (ValueError, r"tokens must have shape \[2\]", 1, logits[0].long()),
    ):
        with pytest.raises(error, match=message):
            neve.top_logprobs(logits, n, tokens=tokens)
