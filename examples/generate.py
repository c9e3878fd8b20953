"""Greedy generation for a batch of prompts with a Hugging Face model, on neve's attention and paged KV cache.

    python examples/generate.py HuggingFaceTB/SmolLM2-135M-Instruct "The capital of France is" "def fib(n):"

The batch is never padded: each forward pass sees the new tokens of all requests as one sequence. So the only
layers that may mix tokens are full and sliding attention; a model with any other kind is refused.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import click
import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface, AutoConfig, AutoModelForCausalLM, AutoTokenizer

import neve

PAGE_SIZE = 16


class PagedCache:
    """Every layer's keys and values, and the indices of the step in progress."""

    def __init__(self, capacities: Sequence[int], device: torch.device) -> None:
        self.device = device
        self.lengths = [0] * len(capacities)
        self.pages: list[list[int]] = [[] for _ in capacities]
        self.page_count = sum(-(-capacity // PAGE_SIZE) for capacity in capacities)
        self.free_pages = iter(range(self.page_count))
        self.layers: dict[torch.nn.Module, tuple[Tensor, Tensor]] = {}

    def begin_step(self, new_tokens: Sequence[int]) -> Tensor:
        """Makes room for so many more tokens of each request, and returns their positions."""
        positions, slots = [], []
        for request, count in enumerate(new_tokens):
            pages = self.pages[request]
            for position in range(self.lengths[request], self.lengths[request] + count):
                if position % PAGE_SIZE == 0:
                    pages.append(next(self.free_pages))
                positions.append(position)
                slots.append(pages[-1] * PAGE_SIZE + position % PAGE_SIZE)
            self.lengths[request] += count
        self.visited: set[torch.nn.Module] = set()
        self.slots = self._indices(slots)
        self.kv_lens = self._indices(self.lengths)
        self.q_offsets = self._indices([0, *itertools.accumulate(new_tokens)])
        self.page_table = self._indices([page for pages in self.pages for page in pages])
        self.page_offsets = self._indices([0, *itertools.accumulate(map(len, self.pages))])
        return self._indices(positions)

    def attend(self, layer: torch.nn.Module, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        if layer not in self.layers:
            shape = self.page_count, PAGE_SIZE
            self.layers[layer] = k.new_empty(*shape, *k.shape[1:]), v.new_empty(*shape, *v.shape[1:])
        caches = self.layers[layer]
        neve.append_kv_(*caches, k, v, self.slots)
        out: Tensor = neve.paged_attention(
            q,
            *caches,
            self.page_table,
            self.kv_lens,
            q_offsets=self.q_offsets,
            page_offsets=self.page_offsets,
            **options,
        )
        return out

    def _indices(self, values: Sequence[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int64, device=self.device)


class CausalMask(NamedTuple):
    sliding_window: int | None


def describe_mask(*, local_size: int | None = None, allow_is_causal_skip: bool = False, **unused: Any) -> CausalMask:
    """transformers calls this for each kind of layer. A layer's mask, not its keywords, says what it sees."""
    if not allow_is_causal_skip:
        raise neve.UnsupportedError("the model's mask is not a causal one, which is all that this example serves")
    return CausalMask(local_size)


def paged_attention_forward(
    layer: torch.nn.Module,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attention_mask: CausalMask | Tensor | None,
    *,
    paged_cache: PagedCache | None = None,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """transformers calls this in each layer, with tensors of [1, heads, tokens, head dim]."""
    if paged_cache is None or not isinstance(attention_mask, CausalMask):
        raise neve.UnsupportedError(f"{type(layer).__name__} needs a mask, or does not pass keywords to its attention")
    for name in ("position_bias", "indices", "block_indices", "sinks"):
        if others.get(name) is not None:
            raise neve.UnsupportedError(f"{type(layer).__name__} passes {name}, which this example does not serve")
    if layer in paged_cache.visited:
        raise neve.UnsupportedError(f"{type(layer).__name__} attends more than once in a step")
    paged_cache.visited.add(layer)
    window = (attention_mask.sliding_window - 1, 0) if attention_mask.sliding_window else None
    rows = (x[0].transpose(0, 1) for x in (q, k, v))
    return paged_cache.attend(layer, *rows, scale=scaling, window=window, softcap=softcap, sinks=s_aux)[None], None


AttentionInterface.register("neve_paged", paged_attention_forward)
AttentionMaskInterface.register("neve_paged", describe_mask)


def load_model(name: str, device: str, dtype: torch.dtype) -> Any:
    """Refuses a model with any layer that would mix the requests, which all share one sequence here."""
    kinds = getattr(AutoConfig.from_pretrained(name).get_text_config(), "layer_types", None) or ()
    if unserved := sorted(set(kinds) - {"full_attention", "sliding_attention"}):
        raise neve.UnsupportedError(f"{name} has layers of {' and '.join(unserved)}, which this example does not serve")
    model: Any = AutoModelForCausalLM.from_pretrained(name, dtype=dtype, attn_implementation="eager").to(device)
    model.set_attn_implementation("neve_paged")
    try:
        check_requests_are_independent(model)
    except (AttributeError, TypeError) as error:
        raise neve.UnsupportedError(f"{type(model).__name__} does not take this example's batches: {error}") from error
    return model


def check_requests_are_independent(model: Any) -> None:
    """A token's logits must follow from its request's paged keys alone, wherever it stands in the batch.

    A convolution, a recurrence or a position that is counted along the batch shows as soon as the neighbours change.
    """
    logits = []
    for first, last in (([5, 6, 7], [8, 9]), ([8, 9], [10, 11, 4])):
        cache = PagedCache([8, 8, 8], model.device)
        logits.append(step(model, cache, [first, [4, 7], last])[1].float())
    if (logits[0] - logits[1]).abs().max() > 8 * torch.finfo(model.dtype).eps * logits[0].abs().max():
        raise neve.UnsupportedError(f"{type(model).__name__} has layers that mix tokens outside its attention")


@torch.inference_mode()
def step(model: Any, cache: PagedCache, new_tokens: Sequence[Sequence[int]]) -> Tensor:
    """Feeds each request its new tokens. Returns the next token's logits for every request that had some."""
    positions = cache.begin_step([len(tokens) for tokens in new_tokens])
    ends = itertools.accumulate(len(tokens) for tokens in new_tokens if tokens)
    logits: Tensor = model(
        input_ids=torch.tensor([list(itertools.chain(*new_tokens))], device=model.device),
        position_ids=positions[None],
        # Without a mask, transformers would lay its own over requests whose positions restart.
        attention_mask=torch.ones_like(positions)[None],
        logits_to_keep=torch.tensor(list(ends), device=model.device) - 1,
        use_cache=False,
        paged_cache=cache,
    ).logits
    if not cache.layers:
        raise neve.UnsupportedError(f"{type(model).__name__} does not use transformers' attention interface")
    return logits[0]


def generate(model: Any, prompts: Sequence[Sequence[int]], max_new_tokens: int) -> list[list[int]]:
    """Each prompt's continuation, up to and including an end-of-text token."""
    end = model.generation_config.eos_token_id
    end_tokens = end if isinstance(end, list) else [end]
    cache = PagedCache([len(prompt) + max_new_tokens for prompt in prompts], model.device)
    continuations: list[list[int]] = [[] for _ in prompts]
    pending = list(prompts)
    for _ in range(max_new_tokens):
        if not (running := [request for request, tokens in enumerate(pending) if tokens]):
            break
        for request, token in zip(running, step(model, cache, pending).argmax(-1).tolist(), strict=True):
            continuations[request].append(token)
            pending[request] = [] if token in end_tokens else [token]
    return continuations


@click.command(help=__doc__.partition("\n")[0])
@click.argument("model_name", metavar="MODEL")
@click.argument("prompts", metavar="PROMPT...", nargs=-1, required=True)
@click.option("--max-new-tokens", type=click.IntRange(min=1), default=32, show_default=True)
@click.option("--device", help="[default: cuda if there is a GPU, else cpu]")
@click.option(
    "--dtype",
    type=click.Choice(["bfloat16", "float16", "float32"]),
    help="[default: float32 on the CPU; on a GPU the checkpoint's, or bfloat16 if that is wider]",
)
def main(model_name: str, prompts: tuple[str, ...], max_new_tokens: int, device: str | None, dtype: str | None) -> None:
    device = device or ("cuda" if torch.cuda.is_available() else "cpu")
    try:
        config, tokenizer = AutoConfig.from_pretrained(model_name), AutoTokenizer.from_pretrained(model_name)
    except (OSError, ValueError) as error:
        raise click.ClickException(f"cannot load {model_name}: {error}") from error
    tokens = tokenizer(list(prompts)).input_ids
    context = getattr(config, "max_position_embeddings", None)
    for number, prompt in enumerate(tokens, 1):
        if not prompt:
            raise click.UsageError(f"prompt {number} is empty")
        if context and len(prompt) + max_new_tokens > context:
            raise click.UsageError(f"prompt {number} and --max-new-tokens exceed the model's {context} positions")

    dtype = dtype or ("float32" if device == "cpu" else "float16" if config.dtype == torch.float16 else "bfloat16")
    try:
        continuations = generate(load_model(model_name, device, getattr(torch, dtype)), tokens, max_new_tokens)
    except (neve.UnsupportedError, neve.build.BuildError) as error:
        raise click.ClickException(str(error)) from error
    for prompt, continuation in zip(tokens, continuations, strict=True):
        click.echo(f"{tokenizer.decode(prompt + continuation, skip_special_tokens=True)}\n")


if __name__ == "__main__":
    main()
