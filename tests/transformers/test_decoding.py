"""Steps of decoding, under all that users do to a cache or a model between two tokens."""

import copy
import gc
import weakref

import pytest
import torch

import neve
from tests.support.decoding import counted_steps, decoded_logits
from tests.support.gpus import needs_bfloat16
from tests.support.graphs import assert_can_be_dropped_during_a_capture, without_the_collector
from tests.support.memory import assert_same_bits

transformers = pytest.importorskip("transformers")

from neve.transformers.decoding import cache as caches  # noqa: E402
from tests.transformers import families  # noqa: E402

# The cache's keyword has another name from transformers 5.27 on.
pytestmark = [pytest.mark.no_memcheck, pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")]


@pytest.fixture(autouse=True)
def _without_gradients():
    with torch.no_grad():
        yield


def pair(model_type, device, **settings):
    """An accelerated model and its eager twin."""
    models = [families.build(model_type, device == "cpu", **settings) for _ in range(2)]
    ours, eager = models if device == "cpu" else (families.in_bfloat16(model, device) for model in models)
    neve.transformers.accelerate(ours)
    return ours, eager


def assert_alike(device, result, wanted):
    """Two runs in bfloat16 differ by about a hundredth of the logits' spread, and a wrong key by far more."""
    errors = (result.float() - wanted.float()).abs().mean(-1)
    assert errors.max() <= (1e-4 if device == "cpu" else 0.06) * wanted.float().std()


def tokens_of(device, *shape):
    return torch.randint(5, 200, shape, generator=torch.Generator().manual_seed(0)).to(device)


def feed(model, cache, tokens, **options):
    return torch.cat([model(token, past_key_values=cache, **options).logits for token in tokens.split(1, 1)], 1)


def started(model, tokens):
    """A cache after a prompt and two steps."""
    cache = model(tokens[:, :5], use_cache=True).past_key_values
    feed(model, cache, tokens[:, 5:7])
    return cache


@pytest.mark.parametrize("model_type", ["gemma3", "qwen3_5_text"])
def test_the_keys_move_when_their_room_is_used_up(model_type, device, monkeypatch):
    monkeypatch.setattr(caches, "MOST_ROOM", 7)
    (ours, eager), inputs = pair(model_type, device), (tokens_of(device, 2, 24), 4, [0, 3])
    with counted_steps() as steps:
        assert_alike(device, decoded_logits(ours, *inputs), decoded_logits(eager, *inputs))
    assert steps == {"recorded": 3, "replayed": 19}


def _crop(cache):
    cache.crop(-2)


def _reorder(cache):
    cache.reorder_cache(torch.tensor([1, 0]))


@pytest.mark.parametrize(("model_type", "change"), [("llama", _crop), ("llama", _reorder), ("qwen3_5_text", _reorder)])
def test_a_cache_may_be_changed_between_steps(model_type, change, device):
    tokens, results = tokens_of(device, 2, 11), []
    with counted_steps() as steps:
        for model in pair(model_type, device):
            change(cache := started(model, tokens))
            results.append(feed(model, cache, tokens[:, 7:]))
    assert_alike(device, *results)
    assert steps == {"recorded": 2, "replayed": 6}


@pytest.mark.parametrize("model_type", ["mistral", "qwen3_5_text"])
def test_the_cache_is_transformers_own_and_its_copies_go_their_own_ways(model_type, device):
    (ours, eager), tokens = pair(model_type, device), tokens_of(device, 2, 20)
    cache, wanted = started(ours, tokens), started(eager, tokens)
    assert type(cache) is transformers.DynamicCache and cache.get_seq_length() == wanted.get_seq_length() == 7
    fork, keys, kept = copy.deepcopy(cache), cache.layers[-1].keys, cache.layers[-1].keys.clone()
    assert_alike(device, feed(ours, cache, tokens[:, 7:12]), feed(eager, copy.deepcopy(wanted), tokens[:, 7:12]))
    assert torch.equal(keys, kept)
    # A model without neve takes the cache over, and several tokens at once.
    assert_alike(device, eager(tokens[:, 12:], past_key_values=cache).logits, eager(tokens).logits[:, 12:])
    assert_alike(device, feed(ours, fork, tokens[:, 12:]), feed(eager, wanted, tokens[:, 12:]))


def test_a_mask_with_a_hole_is_heeded(device):
    tokens, results = tokens_of(device, 2, 12), []
    mask = torch.ones_like(tokens).index_fill(1, torch.tensor([1, 2, 3], device=device), 0)
    for model in pair("llama", device):
        cache = started(model, tokens)
        results.append([feed(model, cache, tokens[:, i : i + 1], attention_mask=mask[:, : i + 1]) for i in (7, 8, 9)])
    assert_alike(device, *(torch.cat(logits, 1) for logits in results))


def _add_a_hook(model):
    model.model.layers[1].mlp.register_forward_hook(lambda layer, inputs, result: -result)


def _overwrite_a_weight(model):
    model.model.layers[1].self_attn.v_proj.weight.neg_()


def _replace_a_weight(model):
    layer = model.model.layers[1].self_attn.v_proj
    layer.weight.data = -layer.weight.data


def _replace_a_layer(model):
    model.model.layers[1].mlp = copy.deepcopy(model.model.layers[0].mlp)


@pytest.mark.parametrize("change", [_add_a_hook, _overwrite_a_weight, _replace_a_weight, _replace_a_layer])
def test_a_model_may_be_changed_between_steps(change, device):
    tokens, results = tokens_of(device, 2, 11), []
    with counted_steps():
        for model in pair("llama", device):
            cache = started(model, tokens)
            change(model)
            results.append(feed(model, cache, tokens[:, 7:]))
    assert_alike(device, *results)


def test_hidden_states_are_returned_and_steps_go_on_after(device):
    tokens, results = tokens_of(device, 2, 11), []
    with counted_steps() as steps:
        for model in pair("llama", device):
            cache = started(model, tokens)
            states = model(tokens[:, 7:8], past_key_values=cache, output_hidden_states=True).hidden_states
            results.append((*states, feed(model, cache, tokens[:, 8:])))
    for result, wanted in zip(*results, strict=True):
        assert_alike(device, result, wanted)
    assert steps == {"recorded": 2, "replayed": 5}


@pytest.mark.parametrize(
    "options", [{"num_beams": 3}, {"prompt_lookup_num_tokens": 3}, {"cache_implementation": "static"}]
)
def test_other_ways_to_generate_give_eagers_tokens(options):
    prompt = tokens_of("cpu", 1, 4).repeat(1, 3)
    with counted_steps():
        assert torch.equal(*(model.generate(prompt, max_new_tokens=12, **options) for model in pair("llama", "cpu")))


@pytest.mark.parametrize("model_type", ["qwen3", "qwen3_5_moe"])
@pytest.mark.parametrize(
    ("format", "options"),
    [
        ("int4", {"block": (1, 64)}),
        ("fp8", {}),
        ("fp8", {"block": (-1, -1)}),
        ("fp8", {"block": (128, 128)}),
        ("int8", {"activations": "int8"}),
        ("mxfp4", {}),
        ("nvfp4", {}),
    ],
    ids=str,
)
def test_quantized_layers_are_joined_and_fused(model_type, format, options, device):
    sizes = {"moe_intermediate_size": 128, "shared_expert_intermediate_size": 128}
    (ours, eager), inputs = pair(model_type, device, **sizes), (tokens_of(device, 2, 14), 9, [0, 3])
    for model in (ours, eager):
        neve.nn.quantize_model(model, format, **options)
    with counted_steps() as steps:
        result, wanted = decoded_logits(ours, *inputs), decoded_logits(eager, *inputs)
    assert steps == {"recorded": 1, "replayed": 4}
    if "activations" in options:  # The last bit of an input may change its code.
        assert (result - wanted).abs().mean() < 0.1 * wanted.std()
    else:
        assert_alike(device, result, wanted)
    for name, tensor in eager.state_dict().items():
        assert torch.equal(ours.state_dict()[name], tensor)


def test_a_cache_and_a_model_are_freed_at_once(device):
    model = pair("llama", device)[0]
    gc.collect()
    with without_the_collector():
        cache = started(model, tokens_of(device, 2, 7))
        buffer = weakref.ref(cache.layers[0].keys.untyped_storage())
        del cache
        assert buffer() is None
        cache, weight = started(model, tokens_of(device, 2, 7)), weakref.ref(model.model.layers[0].mlp.up_proj)
        del model
        assert weight() is None and cache.get_seq_length() == 7


@pytest.mark.gpu
def test_a_cache_may_be_freed_while_its_user_captures_a_graph():
    model, tokens = pair("llama", "cuda")[0], tokens_of("cuda", 2, 7)
    with counted_steps() as steps:
        owners = [started(model, tokens)]
    assert steps["recorded"] == 1
    keys = owners[0].layers[0].keys.clone()
    assert_can_be_dropped_during_a_capture(owners)
    assert_same_bits(started(model, tokens).layers[0].keys, keys)


@pytest.mark.gpu
@pytest.mark.parametrize("model_type", ["mistral", "qwen3_5_text"])
def test_generate_stops_at_the_same_token_when_it_runs_ahead(model_type):
    """A cache that is returned makes it wait for every step."""
    model, prompts = pair(model_type, "cuda")[0], tokens_of("cuda", 2, 9)
    options = {"attention_mask": (torch.arange(9) >= torch.tensor([[0], [4]])).long().cuda(), "max_new_tokens": 30}
    whole = model.generate(prompts, **options, eos_token_id=None, return_dict_in_generate=True).sequences
    options |= {"eos_token_id": [whole[0, 14].item(), whole[1, 20].item()], "pad_token_id": 0}
    with counted_steps() as waiting:
        wanted = model.generate(prompts, **options, return_dict_in_generate=True).sequences
    with counted_steps() as ahead:
        assert torch.equal(model.generate(prompts, **options), wanted) and wanted.shape[1] <= 21
    assert ahead["replayed"] == waiting["replayed"] + 1


@pytest.mark.parametrize("model_type", ["llama", "gpt_oss"])
def test_a_static_cache_is_compiled_as_transformers_does_it(model_type, device):
    (ours, eager), inputs = pair(model_type, device), (tokens_of(device, 2, 12), 5, [0, 3])
    compiling = (
        transformers.CompileConfig() if device == "cuda" else transformers.CompileConfig(backend="eager", mode=None)
    )
    compiling._compile_all_devices = True
    ours.generation_config.update(cache_implementation="static", compile_config=compiling)
    assert_alike(device, decoded_logits(ours, *inputs), decoded_logits(eager, *inputs))
    assert hasattr(ours, "_compiled_call")


@pytest.mark.gpu
def test_a_model_that_cannot_be_recorded_says_so_and_goes_on():
    needs_bfloat16("cuda")
    scaling = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    (ours, eager), inputs = pair("llama", "cuda", rope_parameters=scaling), (tokens_of("cuda", 2, 14), 9)
    with pytest.warns(UserWarning, match="LlamaModel decodes without a CUDA graph"):
        assert_alike("cuda", decoded_logits(ours, *inputs), decoded_logits(eager, *inputs))
    assert torch.rand(3, device="cuda").isfinite().all()
    with counted_steps() as steps:
        started(pair("llama", "cuda")[0], inputs[0])
    assert steps == {"recorded": 1, "replayed": 2}
