"""What Python's checks and references must know without a compiler is compared here with the C++."""

import re
from pathlib import Path

import pytest

import neve
from neve.ops.attention import call
from neve.ops.comm import messages, window
from neve.ops.gemm import forms
from neve.ops.gemm.dense import tiling
from neve.ops.gemm.grouped.steps import GATINGS
from neve.ops.gemm.streamed import plan
from neve.ops.indexer import top_k_indices
from neve.ops.moe import choices
from neve.ops.moe.moe_route import SCORES
from neve.ops.quant import formats
from neve.ops.rows.activation import KINDS
from neve.ops.sampling import filters, random, top_logprobs

PACKAGE = Path(neve.__file__).parent


def constants_in(*paths):
    """The enumerators of these files, and their constants that are arithmetic on those before them."""
    values = {}
    for path in paths:
        source = (PACKAGE / path).read_text()
        for members, definitions in re.findall(r"enum[\w ]+\{(.*?)\}|constexpr int (.*?);", source, re.S):
            value = -1
            for member in (members or definitions).split(","):
                name, _, expression = map(str.strip, member.partition("="))
                is_known = set(re.findall(r"[A-Za-z_]\w*", expression)) <= values.keys() and "?" not in expression
                if is_known and re.fullmatch(r"\w+", name):
                    value = values[name] = eval(expression, {}, values) if expression else value + 1
    return values


@pytest.mark.parametrize(
    ("path", "names"),
    [
        ("include/neve/activation.cuh", KINDS),
        ("ops/gemm/grouped/schedule.cuh", GATINGS),
        ("ops/sampling/sample.cu", filters.ORDERS),
        ("ops/moe/moe_route.cu", SCORES),
    ],
)
def test_choices_are_in_the_order_of_their_enum(path, names):
    values = constants_in(path)
    assert [values["k" + name.title().replace("_", "")] for name in names] == list(range(len(names)))


@pytest.mark.parametrize(
    ("paths", "expected"),
    [
        (
            ["include/neve/rows/codes.cuh"],
            {
                "k" + name.capitalize(): getattr(formats, name)
                for name in ("E4M3", "E5M2", "INT8", "FP6", "E2M1", "INT4")
            },
        ),
        (["include/neve/attention/batch.cuh"], {"kMaxKeys": call.OPEN_WINDOW}),
        (
            ["ops/gemm/formats.cuh", "ops/gemm/dense/schedule.cuh"],
            {"kBlock": forms.BLOCK, "kSplitUnit": tiling._SPLIT_UNIT},
        ),
        (["ops/gemm/streamed/problem.cuh"], {"kMostTokens": plan.MOST_TOKENS}),
        (["ops/indexer/top_k_indices.cu"], {"kLongestWholeRow": top_k_indices._LONGEST_WHOLE_ROW}),
        (["ops/moe/choices.cuh"], {"kMostExperts": choices.MOST_EXPERTS}),
        (["include/neve/sampling/row.cuh", "ops/sampling/summaries.cuh"], {"kChunk": filters.CHUNK}),
        (
            ["include/neve/sampling/random.cuh", "ops/sampling/search_state.cuh"],
            {
                "kProposals": random.PROPOSALS,
                "kDirectDraw": random.DIRECT_DRAW,
                "kCoin": random.COIN,
                "kResidualDraw": random.RESIDUAL_DRAW,
                "kThreads": top_logprobs.MOST_TOKENS,
                "kMostHeld": filters.LARGEST_DIRECT_K,
            },
        ),
        (
            ["ops/comm/rounds.cuh"],
            {
                "kMaxRanks": messages.MOST_RANKS,
                "kMaxBlocks": messages._MOST_BLOCKS,
                "kTimeout": window._TIMEOUT,
                "kMismatch": window._MISMATCH,
            },
        ),
    ],
)
def test_constants_have_the_same_values(paths, expected):
    values = constants_in(*paths)
    assert {name: values[name] for name in expected} == expected
