"""The table of suites. Needs no torch."""

from collections.abc import Sequence

from neve.bench import attention_cases, gemm_cases, model_cases, moe_cases, row_cases, sampling_cases

Case = (
    attention_cases.AttentionCase
    | row_cases.RowCase
    | sampling_cases.SamplingCase
    | gemm_cases.GemmCase
    | moe_cases.MoeCase
    | model_cases.ModelCase
)

SUITES: dict[str, Sequence[Case]] = {
    **attention_cases.SUITES,
    **row_cases.SUITES,
    **sampling_cases.SUITES,
    **gemm_cases.SUITES,
    **moe_cases.SUITES,
    **model_cases.SUITES,
}
