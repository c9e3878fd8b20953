import inspect
import re

import pytest
import torch

import neve
from neve.build import Kernel
from tests.support.manual import ROOT, blocks

pytestmark = pytest.mark.checkout


def test_the_first_example_runs():
    (example,) = blocks("README.md", "python")
    names = {}
    exec(example, names)
    assert names["out"].shape == names["q"].shape and names["out"].isfinite().all()


def test_every_operator_has_an_example():
    examples = "".join(own for page in ["README.md", *ROOT.glob("docs/*.md")] for own in blocks(page, "python"))
    assert [name for name in neve.__all__ if name.islower() and f"neve.{name}(" not in examples] == []


@pytest.mark.parametrize(
    "page",
    [
        "attention", "training", "jax", "recurrent", "rows", "quantization", "linear", "fused", "experts", "sampling",
        "collectives", "sparse", "transformers", "diffusers",
    ],
)  # fmt: skip
def test_the_operators_examples_pass_their_own_checks(page):
    if page in ("jax", "transformers", "diffusers"):
        pytest.importorskip(page)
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


def test_the_api_reference_is_current_and_whole():
    pytest.importorskip("jax")
    from scripts import api_page

    assert (ROOT / "docs/api.md").read_text(encoding="utf-8") == api_page.page() + "\n"
    for name, value in api_page.public_callables():
        if inspect.isclass(value) and issubclass(value, Exception):
            continue
        signature = inspect.signature(value)
        described = [argument for arguments, _ in api_page.entries(value, "Args") for argument in arguments]
        assert sorted(described) == sorted(set(signature.parameters) - {"self"}), name
        assert inspect.isclass(value) or ("Returns:" in value.__doc__) == (signature.return_annotation is not None), (
            name
        )
        assert api_page.entries(value, "Raises") or name == "neve.build.include_dir", name


def test_links_within_the_manual_lead_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
            target = page.parent / path if path else page
            assert target.exists(), f"{page} links to {path}"
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE) if anchor else [""]
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings], page
