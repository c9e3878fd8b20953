"""`neve generate`"""

import contextlib
import importlib.util
import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import click

from neve.build.tiers import TURING_TIER


@click.command()
@click.argument("model_name", metavar="MODEL")
@click.argument("prompts", metavar="PROMPT...", nargs=-1, required=True)
@click.option(
    "--chat", is_flag=True, help="Put each prompt into the model's chat template, and print the answer alone."
)
@click.option("--max-new-tokens", type=click.IntRange(min=1), default=128, show_default=True)
@click.option(
    "--temperature", type=click.FloatRange(min=0), default=0, help="0, the default, takes the likeliest token."
)
@click.option("--seed", type=click.IntRange(0, 2**64 - 1), help="For a temperature over 0.")
@click.option("--device", help="[default: cuda if there is a GPU, else cpu]")
@click.option(
    "--dtype",
    type=click.Choice(["bfloat16", "float16", "float32"]),
    help="[default: float32 on the CPU; on a GPU the checkpoint's, or bfloat16 if that is wider; on Turing float16]",
)
@click.option("--report", is_flag=True, help="Say which layers run on neve, and why the others do not.")
def generate(
    model_name: str, prompts: tuple[str, ...], chat: bool, max_new_tokens: int, temperature: float, seed: int | None,
    device: str | None, dtype: str | None, report: bool,
) -> None:  # fmt: skip
    """Continue prompts, as one batch, with a Hugging Face model or a folder that holds one."""
    if not math.isfinite(temperature):
        raise click.BadParameter("it must be finite", param_hint="--temperature")
    if importlib.util.find_spec("transformers") is None:
        raise click.ClickException("neve generate needs transformers: install neve with its extra of that name")
    import torch
    import transformers

    import neve
    from neve.runtime.rehearsal import rehearse
    from neve.runtime.tensors import find_gpu

    place = _find_device(device)
    try:
        config = transformers.AutoConfig.from_pretrained(model_name, trust_remote_code=False)
        tokenizer = transformers.AutoTokenizer.from_pretrained(model_name, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise click.ClickException(f"cannot load {model_name}: {error}") from error
    rows = _tokenize(tokenizer, prompts, chat)
    context = getattr(config.get_text_config(), "max_position_embeddings", None)
    for number, row in enumerate(rows, 1):
        if context and len(row) + max_new_tokens > context:
            raise click.UsageError(f"prompt {number} and --max-new-tokens exceed the model's {context} positions")

    gpu = find_gpu(place)
    takes_float16 = config.dtype == torch.float16 or (gpu is not None and gpu.tier == TURING_TIER)
    dtype = dtype or ("float32" if gpu is None else "float16" if takes_float16 else "bfloat16")
    model = neve.transformers.load(model_name, device=place, dtype=getattr(torch, dtype), trust_remote_code=False)
    if not model.can_generate() or config.is_encoder_decoder:
        raise click.ClickException(f"{model_name} is a {type(model).__name__}, which does not continue text")
    if report:
        click.echo(neve.transformers.accelerate(model), err=True)

    end = model.generation_config.eos_token_id
    ends = [] if end is None else end if isinstance(end, list) else [end]
    padding = next(x for x in (tokenizer.pad_token_id, *ends, 0) if x is not None)
    longest = max(map(len, rows))
    batch = {
        "input_ids": torch.tensor([[padding] * (longest - len(row)) + row for row in rows], device=place),
        "attention_mask": torch.tensor([[0] * (longest - len(row)) + [1] * len(row) for row in rows], device=place),
        "pad_token_id": padding,
        "num_beams": 1,
        "max_length": None,
    }
    if place.type == "cuda":
        with _progress_bar() as on_progress:
            rehearse(lambda: model.generate(**batch, max_new_tokens=2, min_new_tokens=2, do_sample=False), on_progress)
    if seed is not None:
        torch.manual_seed(seed)
    sampling = {"do_sample": True, "temperature": temperature} if temperature else {"do_sample": False}
    printers = [transformers.TextStreamer(tokenizer, skip_prompt=chat, skip_special_tokens=True) for _ in rows]
    stream = _Stream(printers, rows, ends)
    model.generate(**batch, **sampling, max_new_tokens=max_new_tokens, streamer=stream)
    click.echo(stream.summary(), err=True)


def _find_device(name: str | None) -> Any:
    import torch

    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    except RuntimeError:
        device = None
    if device is None or device.type not in ("cpu", "cuda"):
        raise click.BadParameter(f"{name!r} is not cpu, cuda or cuda:N", param_hint="--device")
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise click.BadParameter(f"torch sees {torch.cuda.device_count()} GPUs", param_hint="--device")
    return device


def _tokenize(tokenizer: Any, prompts: Sequence[str], chat: bool) -> list[list[int]]:
    if chat and not tokenizer.chat_template:
        raise click.UsageError("--chat needs a model with a chat template, and this one has none")
    rows = []
    for number, prompt in enumerate(prompts, 1):
        try:
            prompt.encode()
        except UnicodeEncodeError:
            raise click.UsageError(f"prompt {number} is not text in this terminal's encoding") from None
        if chat:
            turns = [{"role": "user", "content": prompt}]
            rows.append(tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_dict=True)["input_ids"])
        else:
            rows.append(tokenizer(prompt).input_ids)
        if not rows[-1]:
            raise click.UsageError(f"prompt {number} is empty")
    return rows


@contextlib.contextmanager
def _progress_bar() -> Iterator[Callable[[int, int], None]]:
    """It appears only if something is compiled."""
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

    progress = Progress(
        "Compiling kernels", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), console=Console(stderr=True)
    )
    task = progress.add_task("")

    def show(done: int, total: int) -> None:
        progress.start()
        progress.update(task, completed=done, total=total)

    try:
        yield show
    finally:
        if progress.live.is_started:
            progress.stop()


class _Stream:
    """Takes a batch's tokens from `generate`, and prints one text after another, each as soon as it can."""

    def __init__(self, printers: Sequence[Any], prompts: Sequence[list[int]], ends: Sequence[int]) -> None:
        self._printers, self._ends = printers, ends
        self._unprinted = [[prompt] for prompt in prompts]
        self._has_ended, self._current = [False] * len(prompts), 0
        self._times: list[float] = []
        self._count = 0

    def put(self, tokens: Any) -> None:
        self._times.append(time.perf_counter())
        # The first call brings the padded prompts.
        for row, token in enumerate(tokens.flatten().tolist() if len(self._times) > 1 else ()):
            if not self._has_ended[row]:
                self._unprinted[row].append([token])
                self._has_ended[row] = token in self._ends
                self._count += 1
        self._print()

    def end(self) -> None:
        self._has_ended = [True] * len(self._printers)
        self._print()

    def summary(self) -> str:
        start, first, last = self._times[0], self._times[1], self._times[-1]
        summary = f"{self._count} new tokens; the first after {first - start:.3f} s"
        later = self._count - len(self._printers)
        return f"{summary}, then {later / (last - first):.1f} tokens a second" if later else summary

    def _print(self) -> None:
        import torch

        while self._current < len(self._printers):
            printer, unprinted = self._printers[self._current], self._unprinted[self._current]
            for tokens in unprinted:
                printer.put(torch.tensor(tokens))
            unprinted.clear()
            if not self._has_ended[self._current]:
                return
            printer.end()
            click.echo()
            self._current += 1
