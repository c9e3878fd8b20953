"""Real models, and what is recorded of them for machines that cannot download them."""

import os
from pathlib import Path

import torch

SMOLLM2 = os.environ.get("NEVE_TEST_SMOLLM2", "HuggingFaceTB/SmolLM2-135M-Instruct")
PARAGRAPH = (
    "A glacier begins as snow that does not melt in summer. Year after year, new snow falls on top of the old, and its "
    "weight presses the air out of the layers below. The flakes turn into small grains, and the grains slowly grow "
    "together into solid ice. When the ice is thick enough, it starts to move downhill under its own weight. Most "
    "glaciers move only a few centimetres a day, but over thousands of years they can carve deep valleys out of hard "
    "rock. They carry stones and sand with them, and leave these behind in long ridges when they melt. Glaciers hold "
    "most of the fresh water on Earth. Many rivers depend on them during the dry season, and millions of people depend "
    "on those rivers for drinking water, for farming and for electricity. As the climate warms, glaciers in almost "
    "every mountain range are getting smaller, and the water that they lose raises the level of the sea."
)


def recording(name, record):
    """What `record` returns, kept in the folder NEVE_TEST_RECORDINGS if that is set."""
    if not (folder := os.environ.get("NEVE_TEST_RECORDINGS")):
        return record()
    path = Path(folder, f"{name}.pt")
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.save(record(), path)
    return torch.load(path)


@torch.no_grad()
def _record_attention(name, layers, **inputs):
    """The queries, keys and values of those layers, each `[tokens, heads, head dim]`."""
    import transformers

    recorded = []

    def attend(layer, q, k, v, *arguments, **options):
        recorded.append([x[0].transpose(0, 1).bfloat16() for x in (q, k, v)])
        return transformers.AttentionInterface()["sdpa"](layer, q, k, v, *arguments, **options)

    transformers.AttentionInterface.register("recording", attend)
    transformers.AutoModel.from_pretrained(name, dtype=torch.float32, attn_implementation="recording")(**inputs)
    return [recorded[layer] for layer in layers]


def record_smollm2_attention():
    import transformers

    text = " ".join(
        f"Entry {i}: the glacier moved {i * i % 97} metres, and the snow above it turned to ice." for i in range(30)
    )
    tokens = transformers.AutoTokenizer.from_pretrained(SMOLLM2)(text).input_ids[:500]
    return _record_attention(SMOLLM2, (0, 1, 11, 20, 29), input_ids=torch.tensor([tokens]))


def record_vit_attention():
    """On clouds of noise at several scales, 448 pixels wide, which make 785 tokens."""
    generator = torch.Generator().manual_seed(0)
    scales = (torch.randn(1, 3, side, side, generator=generator) / side**0.5 for side in (3, 7, 14, 56, 224))
    image = sum(torch.nn.functional.interpolate(x, size=448, mode="bicubic") for x in scales).tanh()
    return _record_attention(
        "google/vit-base-patch16-224", (0, 3, 6, 11), pixel_values=image, interpolate_pos_encoding=True
    )
