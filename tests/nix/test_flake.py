"""The flake under real, sandboxed Nix. This proves the wiring, not the names and versions of the pinned nixpkgs."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from tests.nix.stand_in import ROOT, Nix
from tests.support.toolkit import write_script

pytestmark = [pytest.mark.nix, pytest.mark.timeout(1200)]

PINNED = ["8.0", "8.9", "9.0", "10.0", "12.0"]
FAMILIES = sorted(path.parent.name for path in ROOT.glob("src/neve/ops/*/kernels.py"))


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
    ran = {case.get("classname") for case in ElementTree.fromstring(report).iter("testcase") if not len(case)}
    needing_more = ("build.test_bundle", "jax.test_operators", "transformers.test_attention", "ops.quant.test_formats")
    assert {f"tests.{name}" for name in needing_more} <= ran
    assert not re.search("could not import|needs cuobjdump", report)


def test_nix_run_is_the_demo_or_any_command(nix):
    assert "sm_90a is built and loaded" in nix.flake("run", ".").stdout
    assert "--peers" in nix.flake("run", ".", "--", "bench", "--help").stdout


def test_the_demo_waits_for_no_prebuilt_kernel_and_has_a_form_on_torch_bin(nix):
    def inputs(app):
        context = "app: builtins.head (builtins.attrNames (builtins.getContext app.program))"
        derivation = nix.flake("eval", "--raw", f".#apps.x86_64-linux.{app}", "--apply", context).stdout
        return {drv["name"] for drv in json.loads(nix("derivation", "show", "--recursive", derivation).stdout).values()}

    assert not [name for name in inputs("default") | inputs("bin") if name.startswith("neve-kernels")]
    assert inputs("bin") & {"torch", "torch-bin"} == {"torch-bin"}


def test_neve_run_starts_the_users_own_python(nix, tmp_path):
    write_script(tmp_path / "python", "echo the user own python")
    finished = nix.flake("run", ".", "--", "run", "--", "python", first_on_path=tmp_path)
    assert finished.stdout == "the user own python\n"


@pytest.mark.parametrize("command", [("run", ".", "--", "run", "--"), ("develop", ".#cpu", "--command")], ids=str)
def test_the_hosts_driver_is_found_and_none_of_its_other_libraries(nix, tmp_path, command):
    listed = {
        "libcuda.so.1 (libc6,x86-64)": "lib/libcuda.so.1",
        "libcuda.so.1 (libc6)": "lib32/libcuda.so.1",
        "libnvidia-ml.so.1 (libc6,x86-64)": "lib/libnvidia-ml.so.1",
        "libc.so.6 (libc6,x86-64)": "lib/libc.so.6",
    }
    (tmp_path / "cache").write_text("".join(f"\t{entry} => /host/{path}\n" for entry, path in listed.items()))
    write_script(tmp_path / "ldconfig", f"cat {tmp_path}/cache")
    printed = nix.flake(*command, "printenv", "LD_LIBRARY_PATH", first_on_path=tmp_path).stdout
    links = {link.name: str(link.readlink()) for link in Path(printed.strip()).iterdir()}
    assert links == {"libcuda.so.1": "/host/lib/libcuda.so.1", "libnvidia-ml.so.1": "/host/lib/libnvidia-ml.so.1"}
    shutil.rmtree(printed.strip())


def test_an_engine_gets_neve_for_its_kernel_libraries(nix):
    derivation = evaluate(nix, "pkgs.python3Packages.sglang.drvPath")
    built = nix("build", "--no-link", "--print-out-paths", f"{derivation}^out").stdout.strip()
    assert "neve-compat-0.2.0" in closure(nix, built)


def test_an_older_nixpkgs_is_refused(nix):
    refused = nix.evaluate("pkgs.python3Packages.neve.drvPath", release="26.05", check=False)
    assert "neve needs nixpkgs 26.11 or later, not 26.05" in refused.stderr


def test_every_output_evaluates_for_aarch64(nix):
    for output in ("packages", "checks", "devShells"):
        systems = "all: map (x: builtins.seq x.drvPath x.system) (builtins.attrValues all)"
        evaluated = nix.flake("eval", "--json", f".#{output}.aarch64-linux", "--apply", systems)
        assert set(json.loads(evaluated.stdout)) == {"aarch64-linux"}
    assert nix.flake("eval", "--raw", ".#formatter.aarch64-linux.name").stdout == "treefmt"


def test_the_package_holds_its_sources_and_names_its_toolchain(nix):
    package = build(nix, "neve") / "site-packages/neve"
    assert (package / "ops/attention/decode/paged_attention.cu").is_file()
    settings = json.loads((package / "build/packaged.json").read_text())
    assert settings["archs"] == PINNED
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
        ("hydraJobs.benchmark.hopper", "cuda, cuda-hopper"),
        ("hydraJobs.gpuCheck.ampere", "cuda, cuda-ampere"),
        ("hydraJobs.gpuCheck.hopper", "cuda, cuda-hopper"),
        ("hydraJobs.gpuCheck.memcheck", "cuda, cuda-hopper"),
    ],
)
def test_a_gpu_check_needs_the_cuda_feature(nix, job, features):
    refused = nix.flake("build", "--no-link", f".#{job}", check=False)
    assert refused.returncode != 0 and f"with features {{{features}}} is required" in refused.stderr


def test_a_gpu_check_fails_where_it_sees_no_gpu(nix):
    failed = nix.flake(
        "build", "--no-link", "--system-features", "cuda big-parallel", ".#default.gpuCheck", check=False
    )
    assert failed.returncode != 0 and "torch sees no GPU" in failed.stderr


def test_hydra_gets_the_reports_of_tests_that_failed(nix):
    assert nix.flake("eval", ".#hydraJobs.gpuCheck.hopper.succeedOnFailure").stdout.strip() == "true"
    failing = """pkgs.python3Packages.neve.tests.cpu.override {
      succeedOnFailure = true;
      runs.first = "echo 'def test_it(): assert 1 == 2' > test_it.py; python -m pytest test_it.py";
      runs.second = "python -m pytest tests/build/test_jobs.py";
    }"""
    derivation = evaluate(nix, f"({failing}).drvPath")
    built = nix.real_path(nix("build", "--no-link", "--print-out-paths", f"{derivation}^out").stdout)
    assert (built / "nix-support/failed").exists() and 'failures="1"' in (built / "first.xml").read_text()
    assert (built / "nix-support/hydra-build-products").read_text().count("report junit") == 2


def test_hydra_gets_the_sizes_of_the_closures(nix):
    metrics = (build(nix, "hydraJobs.closure-size") / "nix-support/hydra-metrics").read_text()
    sizes = {name: int(size) for name, size, _ in map(str.split, metrics.splitlines())}
    assert 0 < sizes["kernels"] < sizes["neve"]


def test_hydra_gets_a_metric_for_each_case_of_a_benchmark():
    (results,) = (ROOT / "benchmarks/results").glob("*h100*.json")
    printed = subprocess.check_output([sys.executable, ROOT / "pkgs/neve/hydra_metrics.py", results], text=True)
    assert re.search(r"^decode-shapes\.1-x-32768\.neve [\d.]+ us$", printed, re.MULTILINE)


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
    assert [pinned[0], overridden[0], configured[0]] == [PINNED, ["8.9", "12.0"], ["9.0a"]]
    assert overridden[1] != pinned[1] and overridden[2] == pinned[2] != configured[2]


def test_a_capability_that_is_too_old_is_named(nix):
    expression = "pkgs.python3Packages.neve.cudaCapabilities"
    mixed = nix.evaluate(expression, config='cudaCapabilities = [ "7.0" "8.6" ];')
    assert json.loads(mixed.stdout) == ["8.6"] and "lists 7.0" in mixed.stderr
    assert "lists 7.0 only" in nix.evaluate(expression, config='cudaCapabilities = [ "7.0" ];', check=False).stderr


def test_make_works_in_the_cpu_shell_without_a_virtual_environment(nix):
    assert "Check:   passed" in nix.flake("develop", ".#cpu", "--command", "make", "demo").stdout
    some = "PYTEST_ADDOPTS=tests/test_package.py tests/build/test_bundle.py tests/ops/test_contract.py"
    some += " -k 'merge_attention or not test_contract'"
    assert " passed" in nix.flake("develop", ".#cpu", "--command", "make", "test", some).stdout
    assert not (nix.project / ".venv").exists()


def closure(nix, path):
    return {Path(line).name.partition("-")[2] for line in nix("path-info", "--recursive", path).stdout.split()}


def test_the_kernels_are_a_verified_bundle_for_each_family_and_capability_and_need_nothing(nix):
    path = nix.flake("build", "--no-link", "--print-out-paths", ".#kernels").stdout.strip()
    bundles = {f"neve-kernels-{family}-{capability}" for family in FAMILIES for capability in PINNED}
    # On 8.9 the modules for 8.0 serve, but for those that meet FP8.
    absent = bundles - closure(nix, path)
    assert closure(nix, path) - bundles == {"neve-kernels"} and all(name.endswith("-8.9") for name in absent)
    assert "neve-kernels-sampling-8.9" in absent and "neve-kernels-gemm-8.9" not in absent
    manifest = json.loads((nix.real_path(path) / "9.0/gemm/manifest.json").read_text())
    assert {module["target"] for module in manifest["modules"]} == {"sm_90a"}
    inputs = json.loads(nix.flake("derivation show", "--recursive", ".#kernels").stdout).values()
    assert "torch" not in {derivation["name"] for derivation in inputs}
    assert {drv["env"]["requiredSystemFeatures"] for drv in inputs if drv["name"] in bundles} == {"big-parallel"}


def bundles_of(nix, kernels="pkgs.neve-kernels"):
    """The derivations that compile, by family."""
    shown = json.loads(nix("derivation", "show", "--recursive", evaluate(nix, f"({kernels}).drvPath")).stdout)
    return {match[1]: path for path in shown if (match := re.search(r"neve-kernels-(\w+)-9\.0", path))}


def test_the_revision_is_recorded_and_compiles_nothing(nix):
    kernels = 'pkgs.neve-kernels.override { revision = "a1b2c3-dirty"; }'
    assert bundles_of(nix, kernels) == bundles_of(nix)
    derivation = evaluate(nix, f"({kernels}).drvPath")
    built = nix.real_path(nix("build", "--no-link", "--print-out-paths", f"{derivation}^out").stdout)
    modules = json.loads((built / "8.0/rows/manifest.json").read_text())["modules"]
    assert {module["revision"] for module in modules} == {"a1b2c3-dirty"}


@pytest.mark.parametrize(
    ("file", "rebuilt"),
    [
        *((f"src/neve/{name}", []) for name in ("__init__.py", "ops/attention/select.py", "runtime/checks.py")),
        *((name, []) for name in ("README.md", "pyproject.toml", "tests/conftest.py")),
        *((f"src/neve/ops/attention/{name}", ["attention"]) for name in ("kernels.py", "decode/tile.cuh")),
        ("src/neve/ops/rows/rope.cu", ["rows"]),
        *((f"src/neve/{name}", FAMILIES) for name in ("build/ninja.py", "include/neve/ffi.h")),
    ],
    ids=str,
)
def test_what_rebuilds_the_kernels(nix, file, rebuilt):
    before = bundles_of(nix)
    with (nix.project / file).open("a") as edited:
        edited.write("\n")
    after = bundles_of(nix)
    shutil.copy(ROOT / file, nix.project / file)
    assert sorted(family for family in before if after[family] != before[family]) == rebuilt


def test_without_the_jit_the_closure_has_no_compiler(nix):
    for with_jit in (True, False):
        derivation = evaluate(
            nix, f"(pkgs.python3Packages.neve.override {{ withJit = {str(with_jit).lower()}; }}).drvPath"
        )
        names = closure(nix, nix("build", "--no-link", "--print-out-paths", f"{derivation}^out").stdout.strip())
        assert "neve-kernels-gemm-9.0" in names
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


def test_a_release_holds_every_build_and_check_and_only_its_own_class_of_gpu(nix):
    def constituents(job):
        described = "map (x: { inherit (x) name; features = x.requiredSystemFeatures or [ ]; })"
        return json.loads(nix.flake("eval", "--json", f".#hydraJobs.{job}.constituents", "--apply", described).stdout)

    common = {"neve-kernels", "neve-compat-0.2.0", "neve-compat-check", "neve-closure-size", "neve-gpu-check-0.2.0"}
    releases = {f"release-{name}": [name] for name in ("ampere", "ada", "hopper", "blackwell", "blackwell-rtx")}
    for job, classes in {"release": ["ampere", "hopper"], **releases}.items():
        jobs = constituents(job)
        assert common <= {each["name"] for each in jobs}
        assert {name for each in jobs for name in each["features"]} == {"cuda", *(f"cuda-{x}" for x in classes)}


def test_the_builder_module_declares_what_the_jobs_require(nix):
    module = '(import ./nix/gpu-builder.nix { inherit (pkgs) lib; config.neve.gpuBuilder.class = "hopper"; }).config'
    config = evaluate(nix, module)
    assert config["nix"]["settings"]["system-features"] == ["cuda-hopper"]
    assert config["programs"]["nix-required-mounts"] == {"enable": True, "presets": {"nvidia-gpu": {"enable": True}}}


def test_the_template_builds_a_bundle_after_the_command_of_its_welcome_text(nix):
    made = nix.folder / "from-template"
    shutil.copytree(nix.flake("eval", "--raw", ".#templates.default.path", "--apply", "toString").stdout, made)
    welcome = nix.flake("eval", "--raw", ".#templates.default.welcomeText").stdout
    (command,) = re.findall(r"^ +nix (.*)", welcome, re.MULTILINE)
    nix(*command.split(), "--override-input", "neve/nixpkgs", f"path:{nix.nixpkgs}", f"path:{made}")
    path = nix("build", "--no-link", "--print-out-paths", f"path:{made}").stdout.strip()
    assert closure(nix, path) == {
        f"softsign-kernels{arch}" for arch in ("", *(f"-{capability}" for capability in PINNED))
    }
    assert (nix.real_path(path) / "9.0/manifest.json").is_file()
