"""The flake under real, sandboxed Nix. This proves the wiring, not the names and versions of the pinned nixpkgs."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.nix.stand_in import ROOT, Nix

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
    report = (build(nix, "checks.x86_64-linux.tests") / "cpu.xml").read_text()
    products = (build(nix, "checks.x86_64-linux.tests") / "nix-support/hydra-build-products").read_text()
    assert products.startswith("report junit ")
    assert 'failures="0"' in report and "test_compiles_cleanly_and_loads" in report


def test_nix_run_is_the_demo_or_any_command(nix):
    assert "sm_90a is built and loaded" in nix.flake("run", ".").stdout
    assert "--peers" in nix.flake("run", ".", "--", "bench", "--help").stdout


def test_the_package_holds_its_sources_and_names_its_toolchain(nix):
    package = build(nix, "neve") / "site-packages/neve"
    assert (package / "ops/attention/decode/paged_attention.cu").is_file()
    settings = json.loads((package / "build/packaged.json").read_text())
    assert settings["archs"] == ["8.0", "8.9", "9.0"]
    assert nix.real_path(settings["cuda_home"]) == build(nix, "cuda-home")
    assert (build(nix, "compat") / "site-packages/flashinfer.py").is_file()
    assert not (package.parent / "flashinfer.py").exists()
    assert (build(nix, "python") / "bin/python").exists() and (build(nix, "default") / "bin/neve").exists()


def test_cuda_home_has_the_usual_layout(nix):
    home = build(nix, "cuda-home")
    for name in ("bin/nvcc", "include/cuda_runtime.h", "include/crt/host_config.h", "lib64/libcudart.so.13"):
        assert (home / name).is_symlink()
    assert not list(home.rglob("*.a"))


@pytest.mark.parametrize(
    ("job", "features"),
    [
        ("neve.gpuCheck", "cuda"),
        ("hydraJobs.gpuCheck.ampere", "cuda, cuda-ampere"),
        ("hydraJobs.gpuCheck.hopper", "cuda, cuda-hopper"),
        ("hydraJobs.gpuCheck.memcheck", "cuda, cuda-hopper"),
    ],
)
def test_a_gpu_check_needs_the_cuda_feature(nix, job, features):
    refused = nix.flake("build", "--no-link", f".#{job}", check=False)
    assert refused.returncode != 0 and f"with features {{{features}}} is required" in refused.stderr


def test_a_gpu_check_fails_where_it_sees_no_gpu(nix):
    failed = nix.flake("build", "--no-link", "--system-features", "cuda", ".#neve.gpuCheck", check=False)
    assert failed.returncode != 0 and "torch sees no GPU" in failed.stderr


def test_only_the_gpu_outputs_have_a_cuda_torch(nix):
    def has_cuda_torch(output):
        closure = json.loads(nix.flake("derivation show", "--recursive", f".#{output}").stdout).values()
        (support,) = {drv["env"]["cudaSupport"] for drv in closure if drv["name"] == "torch"}
        return bool(support)

    for output in ("default", "python", "hydraJobs.gpuCheck.hopper", "devShells.x86_64-linux.default"):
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
    assert [pinned[0], overridden[0], configured[0]] == [["8.0", "8.9", "9.0"], ["8.9", "12.0"], ["9.0a"]]
    assert overridden[1] != pinned[1] and overridden[2] == pinned[2] != configured[2]


def test_a_capability_that_is_too_old_is_named(nix):
    expression = "pkgs.python3Packages.neve.cudaCapabilities"
    mixed = nix.evaluate(expression, config='cudaCapabilities = [ "7.5" "8.6" ];')
    assert json.loads(mixed.stdout) == ["8.6"] and "lists 7.5" in mixed.stderr
    assert "lists 7.5 only" in nix.evaluate(expression, config='cudaCapabilities = [ "7.5" ];', check=False).stderr


def test_make_works_in_the_cpu_shell_without_a_virtual_environment(nix):
    assert "Check:   passed" in nix.flake("develop", ".#cpu", "--command", "make", "demo").stdout
    some = "PYTEST_ADDOPTS=tests/test_package.py tests/build/test_bundle.py tests/ops/test_contract.py"
    some += " -k 'merge_attention or not test_contract'"
    assert " passed" in nix.flake("develop", ".#cpu", "--command", "make", "test", some).stdout
    assert not (nix.project / ".venv").exists()


def closure(nix, path):
    return {Path(line).name.partition("-")[2] for line in nix("path-info", "--recursive", path).stdout.split()}


def test_the_kernels_are_a_verified_bundle_for_each_capability_and_need_nothing(nix):
    path = nix.flake("build", "--no-link", "--print-out-paths", ".#kernels").stdout.strip()
    assert closure(nix, path) == {"neve-kernels", "neve-kernels-8.0", "neve-kernels-8.9", "neve-kernels-9.0"}
    manifest = json.loads((nix.real_path(str((nix.real_path(path) / "9.0").readlink())) / "manifest.json").read_text())
    assert {module["target"] for module in manifest["modules"]} == {"sm_90a"}
    inputs = json.loads(nix.flake("derivation show", "--recursive", ".#kernels").stdout).values()
    assert "torch" not in {derivation["name"] for derivation in inputs}


@pytest.mark.parametrize(
    ("file", "rebuilds"),
    [
        *((f"src/neve/{name}", False) for name in ("__init__.py", "ops/attention/select.py", "runtime/checks.py")),
        *((name, False) for name in ("README.md", "pyproject.toml", "tests/conftest.py")),
        *((f"src/neve/ops/attention/{name}", True) for name in ("kernels.py", "merge_attention.cu", "decode/tile.cuh")),
        *((f"src/neve/{name}", True) for name in ("build/ninja.py", "include/neve/ffi.h")),
    ],
)
def test_what_rebuilds_the_kernels(nix, file, rebuilds):
    before = evaluate(nix, "pkgs.neve-kernels.drvPath")
    with (nix.project / file).open("a") as edited:
        edited.write("\n")
    after = evaluate(nix, "pkgs.neve-kernels.drvPath")
    shutil.copy(ROOT / file, nix.project / file)
    assert (after != before) == rebuilds


def test_without_the_jit_the_closure_has_no_compiler(nix):
    for with_jit in (True, False):
        derivation = evaluate(
            nix, f"(pkgs.python3Packages.neve.override {{ withJit = {str(with_jit).lower()}; }}).drvPath"
        )
        names = closure(nix, nix("build", "--no-link", "--print-out-paths", f"{derivation}^out").stdout.strip())
        assert "neve-kernels-9.0" in names
        assert names & {"cuda_nvcc", "gcc"} == ({"cuda_nvcc", "gcc"} if with_jit else set())


def test_overrides_reach_the_kernels_the_toolkit_and_the_gpu_check(nix):
    def derivations(override):
        paths = "map (x: x.drvPath) [ neve.kernels neve.cudaHome neve.gpuCheck ]"
        return evaluate(nix, f"let neve = pkgs.python3Packages.neve.override {{ {override} }}; in {paths}")

    def changed(override):
        return [ours != theirs for ours, theirs in zip(derivations(override), derivations(""), strict=True)]

    assert changed('cudaCapabilities = [ "8.9" ];') == [True, False, True]
    assert changed('cudaPackages = pkgs.cudaPackages // { cudaMajorMinorVersion = "13.9"; };') == [True, True, True]
    check = 'pkgs.python3Packages.neve.gpuCheck.override { requiredSystemFeatures = [ "h100" ]; }'
    assert evaluate(nix, f"({check}).requiredSystemFeatures") == ["h100"]


def test_the_release_job_holds_all_others(nix):
    names = json.loads(
        nix.flake("eval", "--json", ".#hydraJobs.release.constituents", "--apply", "map (x: x.name)").stdout
    )
    assert {"neve-kernels", "neve-jit", "neve-gpu-check-0.1.0", "neve-memcheck-0.1.0"} <= set(names)


def test_the_builder_module_declares_what_the_jobs_require(nix):
    module = '(import ./nix/gpu-builder.nix { inherit (pkgs) lib; config.neve.gpuBuilder.class = "hopper"; }).config'
    config = evaluate(nix, module)
    assert config["nix"]["settings"]["system-features"] == ["cuda-hopper"]
    assert config["programs"]["nix-required-mounts"] == {"enable": True, "presets": {"nvidia-gpu": {"enable": True}}}


def test_the_template_builds_a_bundle(nix):
    made = nix.folder / "from-template"
    template = nix.flake("eval", "--raw", ".#templates.default.path", "--apply", "toString").stdout
    shutil.copytree(template, made)
    arguments = ["--override-input", "neve", f"path:{nix.project}", "--no-link", "--print-out-paths", f"path:{made}"]
    path = nix.flake("build", *arguments, input_name="neve/nixpkgs").stdout.strip()
    assert closure(nix, path) == {f"softsign-kernels{arch}" for arch in ("", "-8.0", "-8.9", "-9.0")}
