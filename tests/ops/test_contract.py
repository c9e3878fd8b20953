"""What every operator owes. An operator joins with an entry in neve/check/samples."""

import re

import pytest
import torch

import neve
from neve.check.samples import SAMPLES
from tests.support.graphs import assert_same_bits_side_by_side, capture
from tests.support.memory import Embedded, as_bytes, assert_same_bits, needs_gpu_memory, poisoned_allocations
from tests.support.routing import OpRecorder
from tests.support.samples import is_index

pytestmark = [pytest.mark.curated, pytest.mark.parametrize("sample", SAMPLES, ids=lambda sample: sample.operator)]
gpu, no_memcheck = pytest.mark.gpu, pytest.mark.no_memcheck


def layouts(tensors):
    return [(tensor.shape, tensor.dtype, tensor.stride()) for tensor in tensors]


def assert_agrees_with_the_cpu(sample, arguments):
    expected = sample.run({name: tensor.clone() for name, tensor in arguments.items()})
    with poisoned_allocations():
        results = sample.run({name: tensor.cuda() for name, tensor in arguments.items()})
    sample.assert_agree(results, expected)


@gpu
@pytest.mark.parametrize("tokens", [7, 300])
def test_the_kernel_agrees_with_the_reference(sample, tokens):
    assert_agrees_with_the_cpu(sample, sample.arguments("cpu", tokens))


@gpu
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_wild_indices_mean_what_they_do_on_the_cpu(sample, dtype):
    limits = torch.iinfo(dtype)
    wild = torch.tensor([limits.min, -1, limits.max, limits.max // 2 + 2, 10**6, -(10**6)], dtype=dtype)
    for seed in range(8):
        arguments = sample.arguments("cpu", 40 if seed % 2 else 7, seed)
        for name, tensor in arguments.items():
            if is_index(tensor):
                spoiled = torch.rand(tensor.shape) < 0.1
                arguments[name] = torch.where(spoiled, wild[torch.randint_like(tensor, len(wild))], tensor)
        assert_agrees_with_the_cpu(sample, arguments)


def test_zero_rows(sample, device):
    arguments = sample.arguments(device, 0)
    results = sample.run(arguments)
    returned = len(results) - len(sample.written)
    full = sample.run(sample.arguments(device))
    assert [(x.shape, x.dtype) for x in results[:returned]] == [(x[:0].shape, x.dtype) for x in full[:returned]]
    assert_same_bits(results[returned:], [sample.arguments(device, 0)[name] for name in sample.written])


def test_a_second_run_gives_the_same_bits(sample, device):
    with poisoned_allocations():
        first = sample.run(sample.arguments(device, 100))
    assert_same_bits(sample.run(sample.arguments(device, 100)), first)


def test_strided_views_give_the_same_bits(sample, device):
    arguments = sample.arguments(device)
    embedded = {
        name: Embedded(tensor, margin=16 if tensor.dtype == torch.uint8 else 8)
        for name, tensor in arguments.items()
        if name not in sample.vectors
    }
    results = sample.run(arguments | {name: tensor.view for name, tensor in embedded.items()})
    assert_same_bits(results, sample.run(sample.arguments(device)))
    for tensor in embedded.values():
        tensor.assert_guards_intact()


def test_a_strided_last_dimension_matches_or_is_refused(sample, device):
    expected = sample.run(sample.arguments(device))
    for name, tensor in sample.arguments(device).items():
        every_other = tensor.repeat_interleave(2, dim=-1)[..., ::2]
        try:
            assert_same_bits(sample.run({**sample.arguments(device), name: every_other}), expected)
        except ValueError as error:
            assert re.search(rf"last dimension of ([xw]\.)?{name} must be contiguous", str(error))


def test_int64_indices_give_the_same_bits(sample, device):
    wide = {name: tensor.long() if is_index(tensor) else tensor for name, tensor in sample.arguments(device).items()}
    assert_same_bits(sample.run(wide), sample.run(sample.arguments(device)))


@gpu
@no_memcheck
def test_offsets_past_32_bits(sample):
    needs_gpu_memory(9)
    expected = sample.run(sample.arguments("cuda"))
    for name, tensor in sample.arguments("cuda").items():
        if name in sample.vectors:
            continue
        stride = (2**31 // (len(tensor) - 1) // 64 + 1) * 64
        spread = tensor.new_empty_strided(tensor.shape, (stride, *tensor.stride()[1:])).copy_(tensor)
        assert_same_bits(sample.run({**sample.arguments("cuda"), name: spread}), expected)
        del spread
        torch.cuda.empty_cache()


@gpu
@no_memcheck
def test_runs_on_the_current_stream(sample):
    expected = sample.run(sample.arguments("cuda", seed=1))
    arguments, later = sample.arguments("cuda"), sample.arguments("cuda", seed=1)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        for name, tensor in later.items():
            arguments[name].copy_(tensor)
        assert_same_bits(sample.run(arguments), expected)


@gpu
@no_memcheck
@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
@pytest.mark.parametrize("tokens", [0, 7, 40])
def test_a_replayed_graph_sees_new_contents(sample, tokens):
    static = sample.arguments("cuda", tokens)
    graph, results = capture(lambda: sample.run(static))
    for seed in (1, 2):
        for result in results:
            result.fill_(torch.nan if result.is_floating_point() else -2)
        for name, tensor in sample.arguments("cuda", tokens, seed).items():
            static[name].copy_(tensor)
        graph.replay()
        assert_same_bits(results, sample.run(sample.arguments("cuda", tokens, seed)))


@gpu
@no_memcheck
def test_calls_that_share_the_gpu_keep_their_bits(sample):
    def call_for(tokens):
        arguments = sample.arguments("cuda", tokens)
        return lambda: sample.run(arguments | {name: arguments[name].clone() for name in sample.written})

    calls = [call_for(tokens) for tokens in (4, 40, 100)]
    assert_same_bits_side_by_side(calls, [call() for call in calls], 50)


@gpu
@no_memcheck
def test_returns_while_the_gpu_is_busy(sample):
    arguments = sample.arguments("cuda")
    sample.run(arguments)
    torch.cuda._sleep(1_000_000_000)
    sample.run(arguments)
    assert not torch.cuda.current_stream().query()


@gpu
def test_runs_on_the_tensors_device(sample):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    assert_same_bits(sample.run(sample.arguments("cuda:0")), sample.run(sample.arguments("cuda:1")))
    assert torch.cuda.current_device() == 0


def test_meta_tensors_give_the_real_layout(sample, device):
    assert layouts(sample.run(sample.arguments("meta"))) == layouts(sample.run(sample.arguments(device)))


def test_a_bad_argument_is_named_and_nothing_is_written(sample, device):
    arguments = sample.arguments(device)
    for name, tensor in arguments.items():
        elsewhere = "cpu" if device == "cuda" else "meta"
        wrong_rank = tensor.flatten()[0] if sample.any_rank else tensor.repeat(2, 2, *[1] * tensor.dim())
        for bad in ("text", tensor.to(torch.int8), wrong_rank, *[tensor.to(elsewhere)] * (len(arguments) > 1)):
            with pytest.raises((TypeError, ValueError), match=rf"\b{name}\b"):
                sample.run({**arguments, name: bad})
    assert_same_bits(arguments.values(), sample.arguments(device).values())
    assert_same_bits(sample.run(arguments), sample.run(sample.arguments(device)))


def test_asking_for_a_gradient_is_an_error(sample, device):
    expected = sample.run(sample.arguments(device))
    for name, tensor in sample.arguments(device).items():
        if tensor.is_floating_point() and name not in sample.differentiable:
            arguments = {**sample.arguments(device), name: tensor.requires_grad_()}
            with pytest.raises(neve.UnsupportedError, match=f"{name} requires a gradient|gradient is not served"):
                sample.run(arguments)
            with torch.no_grad():
                assert_same_bits(sample.run(arguments), expected)


@no_memcheck
def test_the_op_passes_opcheck_and_marks_exactly_what_it_writes(sample, device):
    with poisoned_allocations(), OpRecorder() as recorded:
        sample.run(sample.arguments(device))
    tensors = {
        spec.name: x
        for spec, x in zip(recorded.op._schema.arguments, recorded.args, strict=True)
        if isinstance(x, torch.Tensor)
    }
    before = {name: as_bytes(tensor) for name, tensor in tensors.items()}
    recorded.op(*recorded.args)
    changed = {name for name, tensor in tensors.items() if not torch.equal(as_bytes(tensor), before[name])}
    assert changed == {spec.name for spec in recorded.op._schema.arguments if spec.is_write} & tensors.keys()
    # The schema's test cannot take FP8, and has just been made on bytes.
    checks = ("test_autograd_registration", "test_faketensor", "test_aot_dispatch_dynamic")
    has_fp8 = any(tensor.itemsize == 1 and tensor.is_floating_point() for tensor in tensors.values())
    torch.library.opcheck(recorded.op, tuple(recorded.args), test_utils=checks if has_fp8 else (*checks, "test_schema"))


@no_memcheck
def test_compiles_once_for_every_size(sample, device):
    torch.compiler.reset()
    # Inductor is slow on the CPU, where it is kept for the writes that it might misplace.
    backend = "aot_eager" if device == "cpu" and not sample.written else "inductor"
    compiled = torch.compile(sample.run, fullgraph=True, dynamic=True, backend=backend)
    # The first size equals no other dimension, or torch would take the two for one.
    for tokens in (7, 2, 300):
        with torch.compiler.set_stance("default" if tokens == 7 else "fail_on_recompile"):
            results = compiled(sample.arguments(device, tokens))
        assert_same_bits(results, sample.run(sample.arguments(device, tokens)))
