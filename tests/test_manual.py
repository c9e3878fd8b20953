import re
from pathlib import Path

import pytest
import torch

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


@pytest.mark.parametrize("page", ["attention", "rows", "quantization", "linear", "experts", "sampling"])
def test_the_operators_examples_pass_their_own_checks(page):
    (example,) = blocks(f"docs/{page}.md", "python")
    assert "assert" in example
    exec(example, {})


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
