"""transformers' continuous batching on neve gives what each request gets alone with eager attention."""

import pytest
import torch
from packaging.version import Version

import neve
from tests.support.decoding import counted_operators
from tests.support.gpus import needs_bfloat16

transformers = pytest.importorskip("transformers")

from tests.transformers import families  # noqa: E402

pytestmark = [pytest.mark.no_memcheck, pytest.mark.filterwarnings("ignore")]
NEW_TOKENS = 12


@pytest.mark.parametrize("model_type", ["llama", "qwen3_moe", "mistral", "gemma2", "gpt_oss", "deepseek_v3"])
@torch.no_grad()
def test_requests_of_any_length_get_eagers_tokens(model_type, device):
    needs_bfloat16(device)
    if model_type == "deepseek_v3" and Version(transformers.__version__) < Version("5.27"):
        pytest.skip("transformers has no paged cache for latents")
    eager, ours = (families.build(model_type, chooses_experts=device == "cpu") for _ in range(2))
    neve.transformers.accelerate(ours if device == "cpu" else families.in_bfloat16(ours, device))
    prompts = [torch.randint(5, 200, [length]).tolist() for length in (70, 1, 16, 7, 33)]
    generation = transformers.GenerationConfig(max_new_tokens=NEW_TOKENS, do_sample=False, eos_token_id=-1)
    # The longest prompt takes several steps, in which others decode.
    batching = transformers.ContinuousBatchingConfig(num_blocks=64, max_batch_tokens=32, max_blocks_per_request=8)
    with counted_operators() as operators:
        results = ours.generate_batch(prompts, generation, batching, progress_bar=False)
    assert ours.config._attn_implementation == "neve" and len(results) == len(prompts)
    assert operators["ragged_attention"] and (operators["paged_attention"] or model_type not in ("llama", "qwen3_moe"))

    shortfalls = []
    for result in results.values():
        tokens = torch.tensor(result.generated_tokens)
        assert len(tokens) == NEW_TOKENS
        logits = eager(torch.tensor([result.prompt_ids + result.generated_tokens[:-1]])).logits[0, -NEW_TOKENS:]
        shortfalls += ((logits.amax(1) - logits.gather(1, tokens[:, None])[:, 0]) / logits.std()).tolist()
    # In bfloat16 a token may be another where two logits are all but equal.
    assert max(shortfalls) <= (1e-4 if device == "cpu" else 0.1)
    assert ours.generate(torch.tensor([prompts[2]], device=device), max_new_tokens=3).shape == (1, 19)


@pytest.mark.gpu
@torch.no_grad()
def test_a_step_waits_for_its_buffers_on_a_busy_gpu(monkeypatch):
    needs_bfloat16("cuda")
    model = families.in_bfloat16(families.build("llama"), "cuda")
    neve.transformers.accelerate(model)
    prompts = [torch.randint(5, 200, [length]).tolist() for length in (70, 1, 16)]

    def generate():
        generation = transformers.GenerationConfig(max_new_tokens=NEW_TOKENS, do_sample=False, eos_token_id=-1)
        batching = transformers.ContinuousBatchingConfig(num_blocks=64, max_batch_tokens=32, max_blocks_per_request=8)
        results = model.generate_batch(prompts, generation, batching, progress_bar=False).values()
        return sorted((result.prompt_ids, result.generated_tokens) for result in results)

    on_an_idle_gpu = generate()
    assert [len(tokens) for _, tokens in on_an_idle_gpu] == [NEW_TOKENS] * len(prompts)
    buffers = transformers.generation.continuous_batching.input_outputs.ContinuousBatchingIOs
    reset = buffers._reset_static_tensors

    def reset_late(self, *arguments, **options):
        if self.device.type == "cuda":
            torch.cuda._sleep(10**8)  # The first step's inputs would arrive before the reset, which then wipes them.
        reset(self, *arguments, **options)

    monkeypatch.setattr(buffers, "_reset_static_tensors", reset_late)
    assert generate() == on_an_idle_gpu
