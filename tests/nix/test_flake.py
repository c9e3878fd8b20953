"""The flake under real, sandboxed Nix. This proves the wiring, not the names and versions of the pinned nixpkgs."""

import json
import subprocess

import pytest

from tests.nix.stand_in import Nix

pytestmark = [pytest.mark.nix, pytest.mark.timeout(1200)]


@pytest.fixture(scope="module")
def nix(tmp_path_factory):
    folder = tmp_path_factory.mktemp("nix")
    yield Nix(folder)
    # The store is large, and read-only.
    subprocess.run(["chmod", "-R", "u+w", folder], check=True)
    subprocess.run(["rm", "-r", folder], check=True)


def build(nix, output):
    return nix.real_path(nix.flake("build", "--no-link", "--print-out-paths", f".#{output}").stdout)


def evaluate(nix, expression, **options):
    return json.loads(nix.evaluate(expression, **options).stdout)


def test_the_checks_pass_in_the_sandbox(nix):
    nix.flake("flake check")
    report = (build(nix, "checks.x86_64-linux.tests") / "junit.xml").read_text()
    assert 'failures="0"' in report and "test_compiles_cleanly_and_loads" in report


def test_nix_run_is_the_demo_or_any_command(nix):
    assert "sm_90a is built and loaded" in nix.flake("run", ".").stdout
    assert "--peers" in nix.flake("run", ".", "--", "bench", "--help").stdout


def test_the_package_holds_its_sources_and_names_its_toolchain(nix):
    package = build(nix, "neve") / "site-packages/neve"
    assert (package / "ops/attention/paged_attention.cu").is_file()
    settings = json.loads((package / "build/packaged.json").read_text())
    assert settings["archs"] == ["8.0", "9.0"]
    assert nix.real_path(settings["cuda_home"]) == build(nix, "cuda-home")
    assert (build(nix, "python") / "bin/python").exists() and (build(nix, "default") / "bin/neve").exists()


def test_cuda_home_has_the_usual_layout(nix):
    home = build(nix, "cuda-home")
    for name in ("bin/nvcc", "include/cuda_runtime.h", "include/crt/host_config.h", "lib64/libcudart.so.13"):
        assert (home / name).is_symlink()
    assert not list(home.rglob("*.a"))


@pytest.mark.parametrize("job", ["neve.gpuCheck", "hydraJobs.gpuCheck.any", "hydraJobs.gpuCheck.portable"])
def test_a_gpu_check_needs_the_cuda_feature(nix, job):
    refused = nix.flake("build", "--no-link", f".#{job}", check=False)
    assert refused.returncode != 0 and "with features {cuda} is required" in refused.stderr


def test_a_gpu_check_fails_where_it_sees_no_gpu(nix):
    failed = nix.flake("build", "--no-link", "--system-features", "cuda", ".#neve.gpuCheck", check=False)
    assert failed.returncode != 0 and "torch sees no GPU" in failed.stderr


def test_only_the_gpu_outputs_have_a_cuda_torch(nix):
    def has_cuda_torch(output):
        closure = json.loads(nix.flake("derivation show", "--recursive", f".#{output}").stdout).values()
        (support,) = {drv["env"]["cudaSupport"] for drv in closure if drv["name"] == "torch"}
        return bool(support)

    for output in ("default", "python", "hydraJobs.gpuCheck.any", "devShells.x86_64-linux.default"):
        assert has_cuda_torch(output)
    for output in ("checks.x86_64-linux.tests", "checks.x86_64-linux.demo", "devShells.x86_64-linux.cpu"):
        assert not has_cuda_torch(output)


def test_the_overlay_reaches_every_python(nix):
    assert evaluate(nix, "[ pkgs.python3Packages.neve.pname pkgs.python312Packages.neve.pname ]") == ["neve", "neve"]


def test_capabilities_are_overridable_without_rebuilding_torch(nix):
    def describe(package, **options):
        torch = 'builtins.head (builtins.filter (p: p.name == "torch") neve.dependencies)'
        fields = f"[ neve.cudaCapabilities neve.gpuCheck.drvPath ({torch}).drvPath ]"
        return evaluate(nix, f"let neve = {package}; in {fields}", **options)

    pinned = describe("pkgs.python3Packages.neve")
    overridden = describe('pkgs.python3Packages.neve.override { cudaCapabilities = [ "8.9" "12.0" ]; }')
    configured = describe("pkgs.python3Packages.neve", config='cudaCapabilities = [ "9.0a" ];')
    assert [pinned[0], overridden[0], configured[0]] == [["8.0", "9.0"], ["8.9", "12.0"], ["9.0a"]]
    assert overridden[1] != pinned[1] and overridden[2] == pinned[2] != configured[2]


def test_a_capability_that_is_too_old_is_named(nix):
    expression = "pkgs.python3Packages.neve.cudaCapabilities"
    mixed = nix.evaluate(expression, config='cudaCapabilities = [ "7.5" "8.6" ];')
    assert json.loads(mixed.stdout) == ["8.6"] and "lists 7.5" in mixed.stderr
    assert "lists 7.5 only" in nix.evaluate(expression, config='cudaCapabilities = [ "7.5" ];', check=False).stderr


def test_make_works_in_the_cpu_shell_without_a_virtual_environment(nix):
    assert "Check:   passed" in nix.flake("develop", ".#cpu", "--command", "make", "demo").stdout
    assert not (nix.project / ".venv").exists()
