"""The table of suites. Needs no torch."""

from collections.abc import Sequence

from neve.bench import (
    attention_cases,
    diffusion_cases,
    engine_cases,
    fused_cases,
    gemm_cases,
    generation_cases,
    indexer_cases,
    model_cases,
    moe_cases,
    recurrent_cases,
    row_cases,
    sampling_cases,
)

Case = (
    attention_cases.AttentionCase
    | indexer_cases.IndexerCase
    | row_cases.RowCase
    | sampling_cases.SamplingCase
    | gemm_cases.GemmCase
    | moe_cases.MoeCase
    | recurrent_cases.RecurrentCase
    | fused_cases.FusedCase
    | model_cases.ModelCase
    | engine_cases.EngineCase
    | diffusion_cases.DiffusionCase
)

PORTABLE_SUITES: dict[str, Sequence[Case]] = {
    "portable-prefill": attention_cases.SUITES["prefill"],
    "portable-paged": [
        case for suite in ("decode", "prefill-paged") for case in attention_cases.SUITES[suite] if not case.sinks
    ],
    "portable-w4": gemm_cases.SUITES["gemm-w4"],
}
"""For the portable tier, beside the peers that use the same instructions."""

SUSTAINED_SUITES: dict[str, Sequence[Case]] = {
    "sustained-model": model_cases.SUITES["model"],
    "sustained-products": (*gemm_cases.LARGEST, moe_cases.SUITES["grouped-fp8"][1]),
}
"""These are timed under a lasting load, and so at the clocks that the card's power limit allows."""

SUITES: dict[str, Sequence[Case]] = {
    **attention_cases.SUITES,
    "indexer": indexer_cases.CASES,
    **row_cases.SUITES,
    **sampling_cases.SUITES,
    **gemm_cases.SUITES,
    **moe_cases.SUITES,
    **recurrent_cases.SUITES,
    **fused_cases.SUITES,
    **model_cases.SUITES,
    "engines": engine_cases.CASES,
    "transformers": generation_cases.CASES,
    "diffusion": diffusion_cases.CASES,
    **SUSTAINED_SUITES,
    **PORTABLE_SUITES,
}

RIVALS = {
    "decode": ("flashinfer", "fa3"),
    "prefill": ("fa3", "cudnn"),
    "prefill-paged": ("fa3", "fa4"),
    "attention-fp8": ("fa3",),
    "attention-8bit": ("fa3", "cudnn"),
    "backward": ("fa4", "cudnn"),
    "mla": ("flashmla", "fa3"),
    "mla-fp8": ("flashmla",),
    "sparse": ("flashmla",),
    "rows": ("flashinfer", "torch"),
    "sampling": ("flashinfer",),
    "gemm-fp8": ("deepgemm", "cutlass"),
    "gemm-int8": ("cutlass",),
    "gemm-w4": ("humming", "marlin", "machete"),
    "grouped-fp8": ("deepgemm",),
    "moe": ("triton",),
    "moe-fp8": ("triton", "humming"),
    "moe-w4": ("humming",),
    "moe-w4a8": ("humming",),
    "delta-rule": ("flashinfer", "fla"),
    "mamba": ("triton",),
    "model": ("cublas+flashinfer",),
    "sustained-model": ("cublas+flashinfer",),
    "sustained-products": ("deepgemm", "cutlass", "humming", "machete"),
    "step": ("floor",),
    "engines": ("stock",),
    "transformers": ("compiled",),
    "diffusion": ("compiled",),
    "portable-prefill": ("fa2",),
    "portable-paged": ("fa2",),
    "portable-w4": ("marlin",),
}
"""The main suites, and what an expert would pick in neve's place. A peer's name starts with its library's.

`floor` is no library, but the time of a case's bytes at the card's rate of reading.
"""
