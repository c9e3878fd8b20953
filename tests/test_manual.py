import re
from pathlib import Path

import pytest
import torch

import neve
from neve.build import Kernel

pytestmark = pytest.mark.checkout

ROOT = Path(__file__).parents[1]


def blocks(page, language):
    return re.findall(
        rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE
    )


def test_the_first_example_runs():
    (example,) = blocks("README.md", "python")
    names = {}
    exec(example, names)
    assert names["out"].shape == names["q"].shape and names["out"].isfinite().all()


def test_every_operator_has_an_example():
    examples = "".join(own for page in ["README.md", *ROOT.glob("docs/*.md")] for own in blocks(page, "python"))
    assert [name for name in neve.__all__ if name.islower() and f"neve.{name}(" not in examples] == []


@pytest.mark.parametrize(
    "page", ["attention", "training", "jax", "rows", "quantization", "linear", "experts", "sampling", "collectives"]
)
def test_the_operators_examples_pass_their_own_checks(page):
    if page == "jax":
        pytest.importorskip("jax")
    examples, names = blocks(f"docs/{page}.md", "python"), {}
    assert examples and all("assert" in example for example in examples)
    for example in examples:
        exec(example, names)


@pytest.mark.nvcc
def test_the_example_kernel_builds_and_on_a_gpu_runs(tmp_path):
    (source,) = blocks("docs/building.md", "cpp")
    (tmp_path / "fill.cu").write_text(source)
    fill = Kernel("fill", [tmp_path / "fill.cu"], variants={"width": [64, 128]}).load(width=128).fill
    with pytest.raises(TypeError, match="expected 2 arguments"):
        fill()
    if torch.cuda.is_available():
        fill(out := torch.zeros(4, 128, device="cuda"), 1.0)
        assert (out == 1).all()
