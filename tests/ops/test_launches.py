"""The route from each operator to its launchers, run dry for a GPU of each tier."""

import pytest
import torch

import neve
from neve.check.samples import EVERY_SAMPLE, SAMPLES
from neve.runtime import exports
from neve.runtime.operator import OPERATORS
from tests.support.dry_run import dry_run, shares_memory
from tests.support.gpus import A100, H100
from tests.support.kernels import KERNELS
from tests.support.routing import OpRecorder

nvcc = pytest.mark.nvcc
every_sample = pytest.mark.parametrize("sample", EVERY_SAMPLE, ids=lambda sample: sample.operator)
PAGED = next(sample for sample in SAMPLES if sample.operator == "paged_attention")


@pytest.fixture(params=[H100, A100], ids=lambda gpu: gpu.tier.name)
def launches(request, monkeypatch):
    monkeypatch.delenv("NVCC_APPEND_FLAGS", raising=False)  # The compile tests then have most of the modules.
    with dry_run(request.param) as recorded:
        yield recorded


def tensors_of(launched):
    return {name: x for name, x in launched.arguments.items() if isinstance(x, torch.Tensor)}


def test_every_operator_has_a_sample():
    reached = set()
    for sample in EVERY_SAMPLE:
        with OpRecorder() as recorded:
            sample.run(sample.arguments("meta"))
        reached.add(recorded.op.name().removeprefix("neve::"))
    assert neve.Communicator
    # These need other ranks or a forward pass, and have suites of their own.
    assert set(OPERATORS) - reached == {"all_reduce", "all_reduce_add_rms_norm", "exchange", "attention_gradients"}


@pytest.mark.parametrize("kernel", KERNELS, ids=lambda kernel: kernel.name)
def test_a_launch_must_name_each_parameter_and_no_other(kernel):
    names = [name for name in exports.parameters(kernel) if not name.endswith("_before")]
    arguments = {name: name for name in reversed(names)}
    assert exports.in_order(kernel, arguments) == [name.removesuffix("_before") for name in exports.parameters(kernel)]
    with pytest.raises(RuntimeError, match=rf"lacks \['{names[0]}'\] and has no place for \['other'\]"):
        exports.in_order(kernel, {"other" if name == names[0] else name: name for name in names})


@nvcc
@every_sample
def test_each_tensor_reaches_the_parameter_of_its_name(sample, launches):
    arguments = sample.arguments("cpu")
    results = sample.run(arguments)
    passed = [pair for launched in launches for pair in tensors_of(launched).items()]
    if sample.operator != "pack_weight":  # Only its quantising is a kernel.
        for name, tensor in arguments.items():
            parameters = {parameter for parameter, x in passed if shares_memory(x, tensor)}
            assert parameters, f"{name} reaches no launcher"
            assert name in parameters or name not in dict(passed), f"{name} is passed as {parameters}"
    if not sample.call:
        for result in results[: len(results) - len(sample.written)]:
            parameters = {parameter for parameter, x in passed if shares_memory(x, result)}
            assert parameters and not parameters & {name for name in arguments if name not in ("scale", "weights")}
    assert passed


@nvcc
@every_sample
def test_the_first_the_repeated_and_the_compiled_call_launch_alike(sample, launches):
    torch.compiler.reset()
    routes = []
    for run in (sample.run, sample.run, torch.compile(sample.run, fullgraph=True, backend="eager")):
        launches.clear()
        run(sample.arguments("cpu"))
        routes.append([launched.described() for launched in launches])
    assert routes[0] and routes[0] == routes[1] == routes[2]


@nvcc
@pytest.mark.parametrize("kernel", ["paged_attention", "prefill_attention"])
def test_attentions_options_reach_the_parameters_of_their_names(launches, kernel):
    arguments = PAGED.arguments("cpu", 300) | {"k_scale": 0.5, "v_scale": 0.25, "scale": 0.125, "softcap": 30.0}
    neve.paged_attention(**arguments, causal=False, window=(5, 2))
    (launched,) = (launched.arguments for launched in launches if launched.kernel.name == kernel)
    expected = {"k_scale": 0.5, "v_scale": 0.25, "scale": 0.125, "softcap": 30, "window_left": 5, "window_right": 2}
    assert {name: launched[name] for name in expected} == expected


@nvcc
@pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU the launcher would go on to launch")
@pytest.mark.parametrize("batch_invariant", [False, True])
def test_the_decode_launcher_finds_its_scratch_large_enough(launches, batch_invariant, request):
    neve.paged_attention(**PAGED.arguments("cpu"), max_q_len=1, batch_invariant=batch_invariant)
    ((kernel, variant, arguments),) = launches
    launcher = exports.load_module(kernel, request.node.callspec.params["launches"], variant)[kernel.name]
    # Its checks come before its first call of CUDA, which fails here.
    with pytest.raises(RuntimeError, match="CUDA: "):
        launcher(*arguments.values())
    with pytest.raises(RuntimeError, match=r"the number of partial rows is \d+, but must be at least \d+"):
        launcher(*(arguments | {"partials": arguments["partials"][1:]}).values())


@nvcc
def test_a_gemm_names_a_tile_that_the_kernel_lists(launches, request):
    for sample in (sample for sample in SAMPLES if sample.operator in ("linear", "moe")):
        sample.run(sample.arguments("cpu", 30))
    gemms = [launched for launched in launches if launched.kernel.name.endswith("linear")]
    for kernel, variant, arguments in gemms:
        listed = exports.read_facts(kernel, request.node.callspec.params["launches"], **variant)
        named = arguments["tile_features"], arguments["tile_tokens"], arguments.get("swap_ab", True)
        assert named in [(tile["features"], tile["tokens"], tile["swap_ab"]) for tile in listed]
    assert len(gemms) == 6


@nvcc
def test_the_backward_pass_launches_with_the_forward_pass_results(launches):
    q, k, v = (torch.randn(2, 70, 4, 128, dtype=torch.bfloat16, requires_grad=True) for _ in range(3))
    out = neve.attention(q, k, v, window=(9, 3))
    gradients = torch.autograd.grad(out, (q, k, v), d_out := torch.ones_like(out))
    forward, backward = (launched.arguments for launched in launches)
    expected = {"q": q, "k": k, "v": v, "out": out, "lse": forward["lse"], "d_out": d_out}
    for name, tensor in (expected | dict(zip(("dq", "dk", "dv"), gradients, strict=True))).items():
        assert shares_memory(backward[name], tensor), name
    assert (backward["window_left"], backward["window_right"]) == (9, 3)
