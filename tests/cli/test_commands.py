import json

import pytest
import torch
from click.testing import CliRunner

from neve.bench import attention, attention_cases, cases, peers
from neve.bench.results import Results, file_name
from neve.build import driver
from neve.cli import main


def neve(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)))


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.delenv("NEVE_TIER", raising=False)


@pytest.mark.nvcc
def test_the_demo_says_that_the_cpu_ran(no_gpu):
    printed = neve("demo").stdout
    assert "sm_90a is built and loaded" in printed and "on the CPU, not the kernel" in printed
    assert "Check:   passed" in printed and "GB/s" not in printed


@pytest.mark.nvcc
def test_the_demo_fails_on_a_wrong_result(no_gpu, monkeypatch):
    right = attention.neve_call
    monkeypatch.setattr(attention, "neve_call", lambda inputs: lambda: right(inputs)() * 1.05)
    result = neve("demo")
    assert result.exit_code == 1 and "is wrong by" in result.stderr


@pytest.mark.gpu
@pytest.mark.no_memcheck
def test_the_demo_on_a_gpu():
    printed = neve("demo").stdout
    assert f"on {torch.cuda.get_device_name()}" in printed and "Check:   passed" in printed and "GB/s" in printed


def test_a_bad_setting_is_a_message_and_no_traceback(monkeypatch):
    monkeypatch.setenv("NEVE_TIER", "fast")
    result = neve("demo")
    assert result.exit_code == 1 and result.stderr.startswith("Error: NEVE_TIER is 'fast'")


def test_bench_without_a_gpu_or_with_an_unknown_suite(no_gpu, tmp_path):
    assert "need a CUDA GPU" in neve("bench", "decode", "--out", tmp_path).stderr
    assert "'decode'" in neve("bench", "prefil").stderr
    assert "there are no results" in neve("bench", "--saved", "--out", tmp_path).stderr
    assert not list(tmp_path.iterdir())


def test_saved_results_are_printed_and_a_damaged_file_is_named(tmp_path):
    results = Results("H100")
    results.replace_suite("decode", {"8 x 1024": {"neve": 16.0}})
    results.write(tmp_path / "h100.json")
    assert "| 8 x 1024 | 16.0 |" in neve("bench", "decode", "--saved", "--out", tmp_path).stdout
    assert neve("bench", "--saved", "--out", tmp_path).stdout.count(" on H100") == 1
    assert "there are no results" in neve("bench", "mla", "--saved", "--out", tmp_path).stderr
    (tmp_path / "h100.json").write_text('{"gpu": "H100"}')
    assert "h100.json is not a file of results" in neve("bench", "--saved", "--out", tmp_path).stderr


@pytest.mark.gpu
@pytest.mark.no_memcheck
def test_bench_times_the_peers_that_give_the_same_result(tmp_path, monkeypatch):
    def refuses(inputs):
        raise RuntimeError("not this shape")

    adapters = {"same": attention.neve_call, "wrong": lambda inputs: inputs.q.clone, "refuses": refuses}
    monkeypatch.setitem(cases.SUITES, "decode", [attention_cases.AttentionCase("small", [4096, 9000])])
    monkeypatch.setattr(peers, "installed_versions", lambda: {"peer": "1.0"})
    monkeypatch.setattr(peers, "PEERS", {name: peers.Peer("peer", call, bool) for name, call in adapters.items()})
    result = neve("bench", "decode", "--out", tmp_path)
    assert "without wrong: its result differs" in result.stderr and "without refuses: not this shape" in result.stderr
    saved = json.loads((tmp_path / file_name(torch.cuda.get_device_name())).read_text())
    assert [row["impl"] for row in saved["rows"]] == ["neve", "same"] and saved["versions"]["peer"] == "1.0"


@pytest.mark.parametrize("command", ["demo", "doctor"])
def test_a_gpu_whose_driver_cannot_be_loaded_is_not_called_absent(no_gpu, monkeypatch, tmp_path, command):
    (card := tmp_path / "0000:3b:00.0").mkdir()
    (card / "vendor").write_text("0x10de\n")
    (card / "class").write_text("0x030200\n")
    monkeypatch.setattr(driver, "_PCI_DEVICES", tmp_path)
    monkeypatch.setattr(driver, "load_driver", lambda: None)
    result = neve(command)
    assert result.exit_code == 1 and "neve-with-host-driver" in result.output and "no GPU" not in result.output
