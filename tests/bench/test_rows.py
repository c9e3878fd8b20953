import dataclasses

import pytest
import torch

from neve.bench import row_cases, row_peers, rows

CASES = {case.name.rpartition(",")[0]: case for suite in row_cases.SUITES.values() for case in suite}


@pytest.mark.parametrize("name", CASES)
def test_torch_is_timed_on_what_neve_computes(name):
    case, results = dataclasses.replace(CASES[name], tokens=128), []
    for adapter in (rows.neve_call, row_peers.compiled_call):
        torch.manual_seed(0)
        with torch.compiler.set_stance("force_eager"):
            results.append(adapter(rows.draw_inputs(case, "cpu"))().float())
    torch.testing.assert_close(*results)
