"""The table of suites. Needs no torch."""

from collections.abc import Sequence

from neve.bench import attention_cases, row_cases

Case = attention_cases.AttentionCase | row_cases.RowCase

SUITES: dict[str, Sequence[Case]] = {**attention_cases.SUITES, **row_cases.SUITES}
