"""A grammar's mask of bits, which must act as logits of -inf do."""

import numpy as np
import pytest
import torch

import neve
from tests.support.memory import Embedded, assert_same_bits
from tests.support.rows import every_dtype
from tests.support.sampling import expected_probs

pytestmark = pytest.mark.curated


def as_words(kept, device):
    """The bits past the vocabulary are set, as xgrammar leaves them."""
    padded = torch.nn.functional.pad(kept, (0, -kept.shape[-1] % 32), value=True)
    words = np.packbits(padded.numpy(), -1, bitorder="little").view("<i4")
    return Embedded(torch.from_numpy(words).to(device), margin=1).view


@every_dtype
@pytest.mark.parametrize("vocabulary", [33, 5001, 32000])
@pytest.mark.parametrize("filters", [{}, {"temperature": 0}, {"top_k": 40}, {"top_p": 0.9, "min_p": 0.01}], ids=str)
def test_the_draws_are_those_of_masked_logits(device, dtype, vocabulary, filters):
    logits, kept = (
        (3 * torch.randn(3, vocabulary)).to(dtype),
        torch.rand(3, vocabulary) < torch.tensor([[0], [0.1], [0.9]]),
    )
    kept[:, -1] = True
    masked, allowed = logits.masked_fill(~kept, -torch.inf).to(device), as_words(kept, device)
    logits = logits.masked_fill(~kept, torch.nan).to(device)
    rows = torch.arange(12, device=device) % 3
    options = {"rows": rows, "seed": torch.arange(12, device=device), "position": 5, "return_logprob": True, **filters}
    ids, logprobs = neve.sample(logits, allowed=allowed, **options)
    assert kept[rows.cpu(), ids.cpu()].all()
    assert_same_bits([ids, logprobs], neve.sample(masked, **options))
    assert_same_bits(neve.sampling_probs(logits, allowed=allowed, **filters), neve.sampling_probs(masked, **filters))


@pytest.mark.parametrize("from_probs", [False, True])
def test_the_filters_see_only_what_is_allowed(device, from_probs):
    logits, kept = torch.randn(1, 300), torch.rand(1, 300) < 0.2
    rows = (logits.softmax(-1) if from_probs else logits).to(device)
    probs = neve.sampling_probs(rows, top_k=7, allowed=as_words(kept, device), from_probs=from_probs)
    expected = expected_probs(logits.masked_fill(~kept, -torch.inf)[0], top_k=7)
    torch.testing.assert_close(probs[0].cpu(), expected.float())


@pytest.mark.parametrize("with_probs", [False, True])
def test_a_draft_is_verified_under_each_nodes_mask(device, with_probs):
    logits, kept = torch.randn(30, 4, 70), torch.rand(30, 4, 70) < 0.5
    logits[..., :3] += 5
    drafts, seeds = torch.randint(3, (30, 4), device=device), torch.arange(30, device=device)
    options = {"draft_probs": logits.softmax(-1).to(device) if with_probs else None, "seed": seeds, "position": 0}
    results = neve.verify_draft(logits.to(device), drafts, allowed=as_words(kept, device), **options)
    assert_same_bits(results, neve.verify_draft(logits.masked_fill(~kept, -torch.inf).to(device), drafts, **options))
    assert results[1].sum() > 0


def test_a_mask_of_the_wrong_width_is_refused():
    with pytest.raises(ValueError, match=r"allowed must have shape \[2, 3\] \(a bit for each of the logits\)"):
        neve.sample(torch.zeros(2, 65), allowed=torch.zeros(2, 2, dtype=torch.int32))
