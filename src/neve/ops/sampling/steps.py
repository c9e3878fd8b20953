"""The sampling kernel's launch, for every operator that is made of it."""

from typing import Any

from neve.ops.sampling.filters import CHUNK, ORDERS, SETTINGS, Filters
from neve.ops.sampling.kernels import SAMPLE
from neve.ops.sampling.random import SAMPLING, Randomness
from neve.runtime.arrays import Array, ceil_div
from neve.runtime.exports import read_facts
from neve.runtime.steps import Steps

_NO_RANDOMNESS: Randomness[Array] = Randomness()


def row_variant(logits: Array, filters: Filters[Array]) -> dict[str, Any]:
    return {"dtype": logits.dtype, "probs": int(filters.from_probs)}


def new_choices(logits: Array, filters: Filters[Array], steps: Steps) -> Array:
    """Scratch in which the kernel says what it kept of each row, for the kernel after it."""
    (facts,) = read_facts(SAMPLE, steps.gpu, **row_variant(logits, filters))
    return steps.empty((*logits.shape[:-1], facts["choice_words"]), "float32")


def new_summaries(logits: Array, steps: Steps) -> Array:
    return steps.empty((*logits.shape[:-1], ceil_div(logits.shape[-1], CHUNK), 2), "float32")


def launch_sample(
    logits: Array, filters: Filters[Array], steps: Steps, random: Randomness[Array] = _NO_RANDOMNESS,
    *, rows: Array | None = None, ids: Array | None = None, logprobs: Array | None = None,
    distribution: Array | None = None, choices: Array | None = None, stream: int = SAMPLING, describes: bool = True,
    masks: bool = False,
) -> None:  # fmt: skip
    """Without `describes` it only draws, which for top-p takes fewer passes than finding the cut."""
    settings = {name: getattr(filters, name) for name in SETTINGS}
    constants = {f"{name}_constant": value for name, value in zip(SETTINGS, filters.constants(), strict=True)}
    steps.launch(
        SAMPLE, row_variant(logits, filters), logits=logits, allowed=filters.allowed, rows=rows, **settings,
        **constants, **random._asdict(), ids=ids, logprobs=logprobs, distribution=distribution, choices=choices,
        summaries=new_summaries(logits, steps), order=ORDERS.index(filters.order), keeps_ties=filters.keep_ties,
        stream=stream, describes=describes, masks=masks,
    )  # fmt: skip
