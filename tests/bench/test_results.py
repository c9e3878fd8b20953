import json
import re
import statistics
from pathlib import Path

import pytest

from neve.bench.cases import PORTABLE_SUITES, RIVALS, SUITES
from neve.bench.peers import PEERS, PORTABLE_PEERS
from neve.bench.results import Results, file_name

ROOT = Path(__file__).parents[2]


def test_a_suite_replaces_only_its_own_rows(tmp_path):
    path = tmp_path / file_name("NVIDIA H100 80GB HBM3")
    results = Results("H100", {"torch": "2.11"})
    results.replace_suite("decode", {"old": {"neve": 1.0}})
    results.replace_suite("other", {"kept": {"neve": 2.0}})
    results.write(path)
    results = Results.read(path)
    results.replace_suite("decode", {"new": {"neve": 3.0}})
    results.write(path)
    assert [file.name for file in tmp_path.iterdir()] == ["nvidia-h100-80gb-hbm3.json"]
    assert json.loads(path.read_text()) == {
        "gpu": "H100",
        "versions": {"torch": "2.11"},
        "rows": [
            {"suite": "other", "case": "kept", "impl": "neve", "us": 2.0},
            {"suite": "decode", "case": "new", "impl": "neve", "us": 3.0},
        ],
    }


def test_ratios_are_against_the_fastest_peer():
    results = Results("H100")
    times = {"8 x 1024": {"neve": 16, "a": 128, "b": 64}, "x": {"neve": 10, "a": 5}, "alone": {"neve": 1}}
    results.replace_suite("decode-shapes", times)
    assert results.table("decode-shapes").splitlines()[2:] == [
        "| 8 x 1024 | 16.0 | 2097 | 128.0 | 64.0 | 4.00 |",
        "| x | 10.0 |  | 5.0 |  | 0.50 |",
        "| alone | 1.0 |  |  |  |  |",
        "",
        "Geometric mean 1.414, worst case 0.500.",
    ]


def test_a_suite_says_which_of_its_rivals_it_lacks():
    results = Results("H100")
    results.replace_suite("gemm-w4", {"x": {"neve": 1, "marlin": 2, "cublas-bf16": 4}})
    assert results.table("gemm-w4").endswith("humming and machete are missing, so the best rival may be faster.")
    results.replace_suite("moe-w4", {"x": {"neve": 1, "humming-moe": 2}})
    assert results.table("moe-w4").endswith("worst case 2.000.")
    results.replace_suite("moe-w4", {"x": {"neve": 1, "humming-moe": 2}, "y": {"neve": 1}})
    assert results.missing_rivals("moe-w4") == ["humming"]


def test_each_rival_has_a_peer_that_serves_its_suite():
    for suite, rivals in RIVALS.items():
        peers = PORTABLE_PEERS if suite in PORTABLE_SUITES else PEERS
        serving = {name.partition("-")[0] for name, peer in peers.items() if any(map(peer.serves, SUITES[suite]))}
        assert suite in ("engines", "step", "transformers", "diffusion") or serving >= set(rivals), suite


@pytest.mark.checkout
def test_the_readme_shows_only_suites_that_have_all_their_rivals():
    results = Results.read(ROOT / "benchmarks/results" / file_name("NVIDIA H100 80GB HBM3"))
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    shown = re.findall(r"^\| \[.*\]\(docs/performance/\w+.md#(.*?)\) \|.*\| (\S+) \| (\S+) \|$", readme, re.MULTILINE)
    assert shown
    for suite, mean, worst in shown:
        ratios = results.ratios(suite).values()
        assert suite in RIVALS and not results.missing_rivals(suite)
        assert (mean, worst) == (f"{statistics.geometric_mean(ratios):.2f}", f"{min(ratios):.2f}"), suite


@pytest.mark.checkout
def test_the_manual_shows_the_saved_results():
    from scripts.performance_page import generate

    for path, text in generate(ROOT).items():
        assert path.read_text(encoding="utf-8") == text, "run `python scripts/performance_page.py`"
    pages = "".join(path.read_text(encoding="utf-8") for path in ROOT.glob("docs/performance/*.md"))
    assert pages.count("\n| Case |") == len(SUITES)
    assert (ROOT / "docs/performance.md").read_text(encoding="utf-8").count("](performance/") == len(SUITES) + 1
    saved = [Results.read(path) for path in (ROOT / "benchmarks/results").glob("*.json")]
    for suite, cases in SUITES.items():
        assert all(list(own.times(suite)) in ([], [case.name for case in cases]) for own in saved)
