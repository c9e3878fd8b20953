"""The cases of diffusers' blocks. Needs no torch."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class DiffusionCase:
    title: str
    model: str
    """Its class in diffusers, whose default settings are those of the published checkpoint."""
    blocks: str
    """The model's list of them."""
    grid: tuple[int, int, int]
    """The tokens along the frames, the height and the width."""
    text_tokens: int
    in_8_bits: bool = False

    @property
    def tokens(self) -> int:
        return math.prod(self.grid)

    @property
    def name(self) -> str:
        return f"{self.title}, {self.tokens} tokens{', 8 bits' * self.in_8_bits}"


_BLOCKS = (
    ("Wan 14B", "WanTransformer3DModel", "blocks", (21, 30, 52), 512),
    ("Flux, two streams", "FluxTransformer2DModel", "transformer_blocks", (1, 64, 64), 512),
    ("Flux, one stream", "FluxTransformer2DModel", "single_transformer_blocks", (1, 64, 64), 512),
    ("LTX-2", "LTX2VideoTransformer3DModel", "transformer_blocks", (16, 16, 24), 1024),
)
CASES = tuple(DiffusionCase(*block, in_8_bits) for block in _BLOCKS for in_8_bits in (False, True))
