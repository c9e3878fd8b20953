"""What every operator owes to the program around it: threads, autocast, default dtypes and torch's transforms."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.autograd import forward_ad

import neve
from neve.check.samples import EVERY_SAMPLE
from tests.support.memory import assert_same_bits

pytestmark = [
    pytest.mark.curated,
    pytest.mark.no_memcheck,
    pytest.mark.parametrize("sample", EVERY_SAMPLE, ids=lambda sample: sample.operator),
]


def first_of(sample, arguments):
    """The name of the first tensor, and the call as a function of it."""
    name = next(iter(arguments))
    return name, lambda tensor: sample.run(arguments | {name: tensor})[0]


def test_it_may_be_a_new_threads_first_call(sample, device):
    # The allocator then has the results' memory at hand, so nothing but the operator reaches CUDA.
    expected = [x.clone() for x in sample.run(sample.arguments(device, 40))]
    calls = [sample.arguments(device, 40) for _ in range(4)]
    for together in (calls[:1], calls[1:]):
        with ThreadPoolExecutor(len(together)) as threads:
            for results in threads.map(sample.run, together):
                assert_same_bits(results, expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_autocast_changes_nothing(sample, device, dtype):
    arguments, expected = sample.arguments(device, 300), sample.run(sample.arguments(device, 300))
    with torch.autocast(torch.device(device).type, dtype):
        assert_same_bits(sample.run(arguments), expected)


def test_the_default_dtype_and_device_change_nothing(sample, device, request):
    arguments, expected = sample.arguments(device, 9), sample.run(sample.arguments(device, 9))
    request.addfinalizer(lambda: torch.set_default_dtype(torch.float32))
    torch.set_default_dtype(torch.bfloat16)
    with torch.device("meta"):
        results = sample.run(arguments)
    assert_same_bits(results, expected)


def test_inference_mode_changes_nothing(sample, device):
    expected = sample.run(sample.arguments(device))
    with torch.inference_mode():
        assert_same_bits(sample.run(sample.arguments(device)), expected)


def test_transforms_are_refused(sample, device):
    arguments = sample.arguments(device)
    sample.run(arguments)  # A call that has been seen before must be refused too.
    name, call = first_of(sample, arguments)
    x = arguments[name]
    attempts = [lambda: torch.func.vmap(call)(x[None])]
    if x.is_floating_point():
        attempts += [
            lambda: torch.func.jvp(call, (x,), (torch.ones_like(x),)),
            lambda: torch.func.grad(lambda x: call(x).float().sum())(x),
        ]
    for attempt in attempts:
        with pytest.raises(neve.UnsupportedError, match=r"torch\.func's transforms"):
            attempt()
    if x.is_floating_point():
        with forward_ad.dual_level(), pytest.raises(neve.UnsupportedError, match="has a tangent"):
            call(forward_ad.make_dual(x, torch.ones_like(x)))


@pytest.fixture(scope="module")
def mesh():
    from torch.distributed.device_mesh import init_device_mesh

    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    yield init_device_mesh("cpu", (1,))
    torch.distributed.destroy_process_group()


def test_tensors_that_no_kernel_can_read_are_refused(sample, mesh):
    from torch.distributed.tensor import DTensor

    arguments = sample.arguments("cpu")
    name, call = first_of(sample, arguments)
    x = arguments[name]
    with pytest.raises(neve.UnsupportedError, match="is a DTensor"):
        call(DTensor.from_local(x, mesh))
    for layout in (torch.strided, torch.jagged) if x.itemsize > 1 else ():
        with pytest.raises(neve.UnsupportedError, match="is a nested or sparse tensor"):
            call(torch.nested.as_nested_tensor([x[:2], x[2:]], layout=layout))
