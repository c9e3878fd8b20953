"""`neve generate`, on a tiny model with a tokenizer of whole words, and on a trained one."""

import os
import re
import subprocess
import sys

import pytest
import torch
from click.testing import CliRunner

from neve.cli import main
from tests.support.models import SMOLLM2

transformers = pytest.importorskip("transformers")

import tokenizers  # noqa: E402

from tests.transformers import families  # noqa: E402

pytestmark = pytest.mark.no_memcheck
_TEMPLATE = "{% for turn in messages %}w7 {{ turn.content }}{% endfor %}{% if add_generation_prompt %} w8{% endif %}"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{i}": i for i in range(256)}, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    folder = tmp_path_factory.mktemp("model")
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, chat_template=_TEMPLATE).save_pretrained(folder)
    model = families.build("llama", eos_token_id=None)
    # The first prompt of the tests ends early.
    model.generation_config.eos_token_id = continuation(model, [5, 6, 7], 3)[-1]
    model.save_pretrained(folder)
    return folder


def continuation(model, prompt, count):
    return model.generate(torch.tensor([prompt]), max_new_tokens=count, do_sample=False)[0, len(prompt) :].tolist()


def as_text(tokens):
    return " ".join(f"w{token}" for token in tokens)


def generate(*arguments):
    return CliRunner().invoke(main, ["generate", *map(str, arguments)])


def test_each_prompt_gets_the_text_that_it_would_alone(folder):
    eager, prompts = transformers.AutoModelForCausalLM.from_pretrained(folder), ([5, 6, 7], [9], [*range(20, 40)])
    continuations = [continuation(eager, prompt, 9) for prompt in prompts]
    result = generate(folder, *map(as_text, prompts), "--max-new-tokens=9", "--device=cpu", "--report")
    assert result.stdout == "".join(f"{as_text(a + b)}\n\n" for a, b in zip(prompts, continuations, strict=True))
    assert re.search(r"^21 new tokens; the first after [\d.]+ s, then [\d.]+ tokens a second$", result.stderr, re.M)
    assert "4 x model.layers.* (decoding): fused attention and MLP" in result.stderr


def test_a_chat_prints_the_answer_alone(folder):
    answer = continuation(transformers.AutoModelForCausalLM.from_pretrained(folder), [7, 30, 31, 8], 5)
    assert generate(folder, "w30 w31", "--chat", "--max-new-tokens=5", "--device=cpu").stdout.strip() == as_text(answer)


def test_a_seed_repeats_a_sampled_text(folder, device):
    options = folder, "w9", "--max-new-tokens=8", "--temperature=2", "--device", device
    first, again, other = (generate(*options, "--seed", seed).stdout for seed in (1, 1, 2))
    assert first == again != other and first.startswith("w9 w")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["w1", ""], "prompt 2 is empty"),
        (["w1 " * 3000], "prompt 1 and --max-new-tokens exceed the model's 2048 positions"),
        (["w1 \udcff"], "prompt 1 is not text"),
        (["w1", "--device=tpu"], "'tpu' is not cpu, cuda or cuda:N"),
        (["w1", "--device=cuda:99"], "torch sees"),
        (["w1", "--temperature=nan"], "it must be finite"),
    ],
)
def test_a_bad_argument_is_named(folder, arguments, message):
    result = generate(folder, *arguments)
    assert result.exit_code == 2 and message in result.stderr


def test_a_folder_without_a_model_is_named(tmp_path):
    result = generate(tmp_path, "w1")
    assert result.exit_code == 1 and f"cannot load {tmp_path}" in result.stderr


@pytest.mark.gpu
@pytest.mark.nvcc
def test_an_empty_cache_is_filled_behind_one_progress_bar(folder, tmp_path):
    command = [sys.executable, "-m", "neve", "generate", folder, "w9 w10", "w4", "--max-new-tokens=9"]
    environment = os.environ | {"NEVE_CACHE_DIR": str(tmp_path), "NEVE_BUNDLE_PATH": ""}
    cold, warm = (subprocess.run(command, env=environment, capture_output=True, text=True, check=True) for _ in "12")
    assert cold.stdout == warm.stdout and cold.stdout.startswith("w9 w10 w")
    assert cold.stderr.count("Compiling kernels") == 1 and "neve: compiling" not in cold.stderr
    assert "ompiling" not in warm.stderr


@pytest.mark.model
def test_smollm2_answers(device):
    printed = generate(SMOLLM2, "The capital of France is", "1, 2, 3,", "--max-new-tokens=5", "--device", device).stdout
    assert printed.startswith("The capital of France is Paris") and "\n1, 2, 3, 4, 5" in printed
    assert (
        "Paris"
        in generate(
            SMOLLM2, "What is the capital of France?", "--chat", "--max-new-tokens=9", "--device", device
        ).stdout
    )
