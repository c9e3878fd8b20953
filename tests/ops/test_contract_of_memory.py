"""What every operator owes to the memory around it: version counters, the rule of aliasing, and rows kept apart."""

import contextlib

import pytest
import torch

import neve
from neve.check.samples import EVERY_SAMPLE, SAMPLES
from neve.runtime.operator import forget_signatures
from tests.support.memory import as_bytes, assert_same_bits
from tests.support.routing import OpRecorder
from tests.support.samples import is_index, takes_out

pytestmark = [pytest.mark.curated, pytest.mark.no_memcheck]
# It equals no other dimension of any sample.
TOKENS = 23


def for_samples(samples):
    return pytest.mark.parametrize("sample", list(samples), ids=lambda sample: sample.operator)


def with_out(sample, device):
    """The arguments, with an `out` if there can be one, and the names of all that is written."""
    arguments = sample.arguments(device, TOKENS)
    if not takes_out(sample):
        return arguments, sample.written
    result = sample.run(sample.arguments(device, TOKENS))[0]
    return arguments | {"out": torch.empty_like(result)}, ("out", *sample.written)


def in_one_pool(first, second):
    """Copies of both, of which the second starts 64 bytes into the first."""
    pool = first.new_zeros(first.nbytes + second.nbytes + 64, dtype=torch.uint8)
    views = [pool[start : start + x.nbytes].view(x.dtype).view(x.shape) for start, x in ((0, first), (64, second))]
    return views[0].copy_(first), views[1].copy_(second)


@for_samples(sample for sample in EVERY_SAMPLE if sample.written or takes_out(sample))
def test_autograd_learns_of_every_write(sample, device):
    arguments, written = with_out(sample, device)
    for route in (contextlib.nullcontext, contextlib.nullcontext, torch.no_grad, OpRecorder):
        before = {name: tensor._version for name, tensor in arguments.items()}
        with route():
            sample.run(arguments)
        assert {name for name, tensor in arguments.items() if tensor._version > before[name]} == set(written)


def test_a_backward_pass_refuses_a_tensor_that_was_overwritten(device):
    x, trained = torch.randn(4, 64, device=device), torch.randn(8, 64, device=device, requires_grad=True)
    compiled = torch.compile(neve.add_rms_norm_, fullgraph=True, backend="aot_eager")
    for add_rms_norm_ in (neve.add_rms_norm_, neve.add_rms_norm_, compiled):
        loss = torch.nn.functional.linear(x, trained).sum()
        add_rms_norm_(torch.ones_like(x), x)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


@for_samples(sample for sample in SAMPLES if sample.written or takes_out(sample))
def test_an_input_may_share_memory_with_what_is_written(sample, device):
    _, written = with_out(sample, device)
    for name in (name for name, x in sample.arguments(device).items() if x.is_floating_point() and name not in written):
        arguments, _ = with_out(sample, device)
        arguments[name], arguments[written[0]] = in_one_pool(arguments[name], arguments[written[0]])
        if written[0] == "out":  # What it held is of no account, so the input keeps its values.
            arguments[name].copy_(sample.arguments(device, TOKENS)[name])
        elif arguments[name].dtype != arguments[written[0]].dtype or "scale" in name:
            continue
        expected = sample.run({name: tensor.clone() for name, tensor in arguments.items()})
        assert_same_bits(sample.run(arguments), expected)


@for_samples(sample for sample in EVERY_SAMPLE if sample.written or takes_out(sample))
def test_what_is_written_must_not_overlap(sample, device):
    arguments, written = with_out(sample, device)
    before = {name: tensor.clone() for name, tensor in arguments.items()}
    for name in (name for name in written if arguments[name].dim() > 1):
        tensor = arguments[name]
        overlapping = tensor.as_strided(tensor.shape, (tensor.stride(0) // 2, *tensor.stride()[1:]))
        with pytest.raises(ValueError, match=f"{name} is written, so its elements must not overlap"):
            sample.run(arguments | {name: overlapping})
    if len(written) > 1:
        shared = dict(zip(written, in_one_pool(*(arguments[name] for name in written[:2])), strict=False))
        with pytest.raises(ValueError, match="are both written, so they must not overlap"):
            sample.run(arguments | shared)
    assert_same_bits(arguments.values(), before.values())


def test_interleaved_views_of_one_pool_are_not_copied_or_refused(device):
    pool, (k, v) = (
        torch.zeros(4, 16, 2, 2, 64, device=device).bfloat16(),
        torch.randn(2, 5, 2, 64).bfloat16().to(device),
    )
    neve.append_kv_(pool[:, :, 0], pool[:, :, 1], k, v, torch.arange(5, device=device))
    assert_same_bits([pool[0, :5, 0], pool[0, :5, 1]], [k, v])


@for_samples(sample for sample in SAMPLES if any(x.is_floating_point() for x in sample.arguments("cpu").values()))
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_value_that_is_not_finite_stays_in_its_row(sample, device, poison):
    expected = sample.run(sample.arguments(device, TOKENS))
    rows = [name for name, x in sample.arguments("cpu", TOKENS).items() if x.is_floating_point() and len(x) == TOKENS]
    assert rows
    for name in rows:
        arguments = sample.arguments(device, TOKENS)
        arguments[name][11:12] = poison
        for actual, wanted in zip(sample.run(arguments), expected, strict=True):
            # A cache has a row for each slot of each page, and a pool of states one for each slot.
            count = len(actual) * (1 if len(actual) == TOKENS or "states" in sample.written else actual.shape[1])
            changed = (as_bytes(actual).view(count, -1) != as_bytes(wanted).view(count, -1)).any(1)
            assert changed.sum() <= 1 and (count != TOKENS or changed.sum() == changed[11]), name


@for_samples(SAMPLES)
def test_neve_check_names_an_index_that_is_out_of_range(sample, device, monkeypatch, request):
    monkeypatch.setenv("NEVE_CHECK", "1")
    forget_signatures()
    request.addfinalizer(forget_signatures)
    arguments = sample.arguments(device)
    if sample.operator in ("ragged_attention", "grouped_linear"):  # Their lengths are drawn past the offsets' spans.
        arguments["lens" if "lens" in arguments else "kv_lens"].zero_()
    results = sample.run({name: tensor.clone() for name, tensor in arguments.items()})
    # Any integer is a valid setting, or length of a tree's prefix.
    unlimited = ("top_k", "seed", "position", *(["kv_lens"] if sample.operator == "build_draft_tree" else []))
    for name in (name for name, x in arguments.items() if is_index(x) and name not in unlimited):
        wild = arguments[name].clone()
        wild[(slice(1, None), ...) if name.endswith("offsets") else ...] = 10**6
        with pytest.raises(ValueError, match=rf"NEVE_CHECK: {name}\[.* is 1000000, but must be from"):
            sample.run(arguments | {name: wild})
    monkeypatch.delenv("NEVE_CHECK")
    assert_same_bits(results, sample.run(arguments))
