import types

import pytest
import torch
import torch.distributed as dist

from neve.engines import all_reduce
from tests.support.memory import assert_same_bits
from tests.support.ranks import drawn, run_ranks, summed_in_order


def sums(rank, ranks):
    left_to_the_engine = []
    group = types.SimpleNamespace(all_reduce=left_to_the_engine.append)
    all_reduce.take(group, dist.group.WORLD)
    parts = [drawn(own, (3, 512)) for own in range(ranks)]
    assert_same_bits(group.all_reduce(parts[rank].cuda()), summed_in_order(parts))
    for x in (torch.ones(8, dtype=torch.int64), torch.ones(5 << 20, dtype=torch.bfloat16)):
        group.all_reduce(x.cuda())
    assert [len(x) for x in left_to_the_engine] == [8, 5 << 20]


@pytest.mark.gpu
@pytest.mark.no_memcheck
def test_neve_sums_what_it_serves_and_leaves_the_rest():
    run_ranks(sums, 2)
