"""Generates text for a batch of prompts: a paged cache, chunked prefill, a CUDA graph for decoding, and sampling.

python examples/decoder/engine.py HuggingFaceTB/SmolLM2-135M-Instruct "The capital of France is" "def fib(n):"
"""

import itertools
from collections.abc import Collection, Sequence
from typing import Any

import click
import torch
from model import check_served, decoder_of
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import neve
from neve.bench.decoder import PAGE_SIZE, Batch, Decoder


class Engine:
    """Holds a request for each capacity, in tokens."""

    def __init__(self, decoder: Decoder, capacities: Sequence[int]) -> None:
        if max(capacities) > (context := len(decoder.cos)):
            raise ValueError(f"a request of {max(capacities)} tokens exceeds the model's {context} positions")
        counts, free = [-(-capacity // PAGE_SIZE) for capacity in capacities], itertools.count()
        self.decoder, self.cache, self.lengths = decoder, decoder.new_cache(sum(counts)), [0] * len(counts)
        self.pages = [list(itertools.islice(free, count)) for count in counts]
        self.page_table = self._tensor([pages + [-1] * (max(counts) - len(pages)) for pages in self.pages])
        self._graph: torch.cuda.CUDAGraph | None = None

    @torch.inference_mode()
    def step(self, feeds: Sequence[Sequence[int]]) -> Tensor:
        """Gives each request its new tokens. Returns a row of logits for each, which means nothing if it had none."""
        rows: list[list[tuple[int, int, int]]] = []
        for request, (tokens, pages) in enumerate(zip(feeds, self.pages, strict=True)):
            placed = enumerate(tokens, self.lengths[request])
            rows.append([(token, at, pages[at // PAGE_SIZE] * PAGE_SIZE + at % PAGE_SIZE) for at, token in placed])
            self.lengths[request] += len(tokens)
        if max(map(len, feeds)) > 1:
            ids, positions, slots = self._tensor([row for own in rows for row in own]).T
            q_offsets, kv_lens = self._tensor([0, *itertools.accumulate(map(len, feeds))]), self._tensor(self.lengths)
            return self.decoder(Batch(ids, positions, slots, kv_lens, self.page_table, q_offsets), self.cache)
        # An idle request keeps its row, with no keys and a slot that is skipped.
        return self._decode(self._tensor([(*own[0], own[0][1] + 1) if own else (0, 0, -1, 0) for own in rows]))

    def _decode(self, indices: Tensor) -> Tensor:
        tokens, positions, slots, kv_lens = indices.T
        batch = Batch(tokens, positions, slots, kv_lens, self.page_table)
        if not indices.is_cuda:
            return self.decoder(batch, self.cache)
        if self._graph is None:
            self.decoder(batch, self.cache)  # Loads the kernels, which a capture cannot.
            self._graph, self._indices = torch.cuda.CUDAGraph(), indices
            with torch.cuda.graph(self._graph):
                self._logits = self.decoder(batch, self.cache)
        self._indices.copy_(indices)
        self._graph.replay()
        return self._logits.clone()

    def _tensor(self, values: Sequence[Any]) -> Tensor:
        return torch.tensor(values, dtype=torch.int64, device=self.decoder.embedding.device)


def generate(
    decoder: Decoder, prompts: Sequence[Sequence[int]], max_new_tokens: int, *, end_tokens: Collection[int] = (),
    chunk: int = 2048, seed: int = 0, **filters: Any,
) -> list[list[int]]:  # fmt: skip
    """Each prompt's continuation. A step takes at most `chunk` tokens of prompts. `filters` are `neve.sample`'s."""
    if not all(prompts):
        raise ValueError(f"prompt {[bool(prompt) for prompt in prompts].index(False) + 1} is empty")
    engine = Engine(decoder, [len(prompt) + max_new_tokens for prompt in prompts])
    seeds = torch.arange(len(prompts), device=decoder.embedding.device) + (seed << 20)
    pending = [list(prompt) for prompt in prompts]
    continuations: list[list[int]] = [[] for _ in prompts]
    while any(pending):
        feeds, room = [], chunk
        for tokens, continuation in zip(pending, continuations, strict=True):
            feeds.append(tokens[: 1 if continuation else room])
            room -= 0 if continuation else len(feeds[-1])
        logits = engine.step(feeds)
        drawn = neve.sample(logits, seed=seeds, position=seeds.new_tensor(engine.lengths), **filters).tolist()
        for request, fed in enumerate(feeds):
            del pending[request][: len(fed)]
            if fed and not pending[request]:
                continuations[request].append(drawn[request])
                if drawn[request] not in end_tokens and len(continuations[request]) < max_new_tokens:
                    pending[request].append(drawn[request])
    return continuations


@click.command(help=__doc__.partition("\n")[0], context_settings={"show_default": True})
@click.argument("model_name", metavar="MODEL")
@click.argument("prompts", metavar="PROMPT...", nargs=-1, required=True)
@click.option("--max-new-tokens", type=click.IntRange(min=1), default=32)
@click.option("--temperature", type=click.FloatRange(min=0), default=0.0, help="0 is greedy.")
@click.option("--top-k", type=click.IntRange(min=1))
@click.option("--top-p", type=click.FloatRange(0, 1))
@click.option("--seed", type=click.IntRange(0, 2**32), default=0)
@click.option("--chunk", type=click.IntRange(min=1), default=2048, help="The most tokens of prompts in a step.")
@click.option("--fp8", is_flag=True, help="Quantise the layers' weights, and the prompts' activations.")
def main(model_name: str, prompts: tuple[str, ...], max_new_tokens: int, fp8: bool, **options: Any) -> None:
    device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    try:
        check_served(AutoConfig.from_pretrained(model_name))
        tokenizer = AutoTokenizer.from_pretrained(model_name)
        checkpoint: Any = AutoModelForCausalLM.from_pretrained(model_name, dtype=dtype)
        tokens, end = tokenizer(list(prompts)).input_ids, checkpoint.generation_config.eos_token_id
        decoder, end_tokens = decoder_of(checkpoint, device, fp8=fp8), end if isinstance(end, list) else [end]
        continuations = generate(decoder, tokens, max_new_tokens, end_tokens=end_tokens, **options)
    except (OSError, ValueError, neve.UnsupportedError, neve.build.BuildError) as error:
        raise click.ClickException(f"{model_name}: {error}") from error
    for prompt, continuation in zip(tokens, continuations, strict=True):
        click.echo(f"{tokenizer.decode(prompt + continuation, skip_special_tokens=True)}\n")


if __name__ == "__main__":
    main()
