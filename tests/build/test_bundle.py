"""Bundles from the command line to the loader, with the stub compiler."""

import errno
import hashlib
import json
import os
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from neve import __version__
from neve.build import BuildError, Kernel, jobs, toolchain
from neve.build.manifest import Entry, read_manifest
from neve.build.target import choose_target
from neve.cli import main
from tests.support.toolkit import SOURCE, run_python

KERNELS = """
from pathlib import Path
from neve.build import Kernel
HERE = Path(__file__).parent
WIDE = Kernel("wide", HERE / "kernel.cu", variants={"width": [1, 2], "kind": ["a"]}, include_dirs=HERE / "outside")
OTHERS = [Kernel("hopper_only", HERE / "kernel.cu", archs="9.0a", flags="-DWIDTH=7", include_dirs=HERE / "outside")]
"""


class Project:
    def __init__(self, folder):
        self.folder, self.bundle, self.file = folder, folder / "bundle", folder / "kernels.py"
        (folder / "outside").mkdir(parents=True)
        (folder / "outside/base.h").write_text("#define BASE 1000\n")
        (folder / "kernel.cu").write_text("#include <base.h>\n#define VALUE BASE * WIDTH + NEVE_ARCH\n" + SOURCE)
        self.file.write_text(KERNELS)

    def neve(self, *arguments, code=0):
        result = CliRunner().invoke(main, [*map(str, arguments), "--kernels", str(self.file)], catch_exceptions=False)
        assert result.exit_code == code, result.output
        return result.output

    def build(self, *arguments, code=0):
        return self.neve("build", "--out", self.bundle, *arguments, code=code)

    def load(self, gpu=(9, 0), width=1):
        variants = {"width": [1, 2], "kind": ["a"]}
        kernel = Kernel("wide", self.folder / "kernel.cu", variants=variants, include_dirs=self.folder / "outside")
        return kernel.load_for(choose_target(gpu), {"width": width, "kind": "a"}).value()

    def contents(self):
        return [str(entry) for entry in read_manifest(self.bundle)]

    def edit_manifest(self, **changes):
        manifest = json.loads((self.bundle / "manifest.json").read_text())
        manifest["modules"] = [module | changes for module in manifest["modules"]]
        (self.bundle / "manifest.json").write_text(json.dumps(manifest))


@pytest.fixture
def project(tmp_path, toolkit):
    return Project(tmp_path / "a project: $HOME")


@pytest.fixture
def deployed(project, tmp_path, monkeypatch):
    """With one module, for sm_90a, and the JIT off. NEVE_BUNDLE_PATH cannot hold the project's colon."""
    project.bundle = tmp_path / "a $bundle"
    project.build("--arch", "9.0", "--only", "wide[width=1*")
    monkeypatch.setenv("NEVE_BUNDLE_PATH", f":{project.bundle}")
    monkeypatch.setenv("NEVE_JIT", "0")
    return project


def module_of(project):
    return project.bundle / read_manifest(project.bundle)[0].file


def test_every_variant_is_built_for_every_target_and_what_is_not_is_named(project, monkeypatch):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "7.0;8.0;9.0")
    with pytest.warns(UserWarning, match="lists 7.0"):
        printed = project.build()
    assert "hopper_only is not built for 8.0" in printed
    wide = [f"wide[width={width}, kind=a] for {target}" for width in (1, 2) for target in ("sm_80", "sm_90a")]
    assert project.contents() == ["hopper_only for sm_90a", *wide]
    assert "5, each identical to a new build" in project.neve("verify", "--rebuild", project.bundle)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--arch", "9.0 9.9"], "nvcc 99.0.1 cannot build for 9.9"),
        (["--arch", "7.0"], "--arch lists 7.0"),
        (["--arch", "9.x"], "--arch: '9.x' is not"),
        (["--only", "narrow*"], "no variant matches 'narrow*'"),
        (["--arch", "8.0", "--only", "hopper_only"], "nothing to build"),
        (["--wheel", "--name", "../up"], "../up"),
    ],
)
def test_an_impossible_build_is_refused_before_it_compiles(project, toolkit, arguments, message):
    assert message in project.build(*arguments, code=1)
    assert not toolkit.calls and not project.bundle.exists()


def test_a_folder_that_is_no_bundle_is_left_alone(project):
    assert "neither empty nor a bundle" in project.neve("build", "--out", project.folder, code=1)


def test_a_broken_kernels_file_is_named(project):
    for text, message in (("1 / 0", "kernels.py failed: ZeroDivisionError"), ("x = 1", "defines no neve.build.Kernel")):
        project.file.write_text(text)
        assert message in project.build(code=1)


def test_a_second_build_adds_and_replaces_and_a_failed_one_changes_nothing(deployed, toolkit, monkeypatch):
    def files():
        return {path.name: path.read_bytes() for path in deployed.bundle.iterdir()}

    (deployed.folder / "outside/base.h").write_text("#define BASE 2000\n")
    deployed.build("--arch", "8.0;9.0", "--only", "wide[kind=a,width=1]")
    assert (deployed.load(), deployed.load((8, 0)), len(before := files())) == (2090, 2080, 4)

    toolkit.before_compiling("exit 1")
    assert "failed" in deployed.build("--arch", "8.9", code=1)
    toolkit.before_compiling("")
    write = Path.write_bytes

    def fill_the_disk(path, content):
        write(path, content)
        if content.startswith(b'{\n "format"'):
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", fill_the_disk)
    assert "No space left" in deployed.build("--arch", "8.9", code=1)
    assert files() == before


def test_a_hit_needs_no_compiler_no_outside_header_and_writes_nothing(deployed, toolkit, tmp_path):
    shutil.rmtree(toolkit.home), shutil.rmtree(deployed.folder / "outside")
    program = """
import os, runpy
events = []
def watch(event, arguments):
    if event in ("subprocess.Popen", "os.mkdir") or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)):
        events.append(arguments)
sys.addaudithook(watch)
from neve.build.target import choose_target
module = runpy.run_path(sys.argv[1])["WIDE"].load_for(choose_target((9, 0)), {"width": 1, "kind": "a"})
print(module.value(), events)
"""
    environment = os.environ | {"PATH": "", "NEVE_JIT": "", "PYTHONDONTWRITEBYTECODE": "1"}
    assert run_python(program, deployed.file, env=environment) == "1090 []"
    assert not (tmp_path / "cache").exists()


def test_a_module_serves_its_family_and_its_tier_only(deployed, monkeypatch):
    deployed.build("--arch", "8.0 8.9")
    assert [deployed.load(gpu) for gpu in ((8, 0), (8, 6), (8, 9), (9, 0))] == [1080, 1080, 1089, 1090]
    with pytest.raises(BuildError, match="for sm_120 is in no bundle"):
        deployed.load((12, 0))
    monkeypatch.setenv("NEVE_TIER", "portable")
    with pytest.raises(BuildError, match="NEVE_TIER=portable neve build"):
        deployed.load()
    deployed.build("--arch", "9.0", "--only", "wide")
    assert deployed.load() == 1080


def test_a_miss_names_the_command_that_mends_it(deployed):
    with pytest.raises(BuildError, match=r"wide\[width=2, kind=a\] for sm_90a is in no bundle .*NEVE_JIT") as error:
        deployed.load(width=2)
    (command,) = (line for line in str(error.value).splitlines() if "neve build" in line)
    deployed.neve(
        *({"FILE": deployed.file, "DIR": deployed.bundle}.get(word, word) for word in shlex.split(command)[1:])
    )
    assert deployed.load(width=2) == 2090


def test_with_the_jit_off_the_cache_still_serves(deployed, toolkit, monkeypatch):
    monkeypatch.setenv("NEVE_JIT", "1")
    deployed.load(width=2)
    monkeypatch.setenv("NEVE_JIT", " False")
    assert (deployed.load(width=2), len(toolkit.calls)) == (2090, 2)
    monkeypatch.setenv("NEVE_JIT", "maybe")
    with pytest.raises(ValueError, match="NEVE_JIT is 'maybe'"):
        deployed.load()


@pytest.mark.parametrize("file", ["kernel.cu", "outside/base.h"])
def test_a_stale_module_is_reported_and_never_loaded(deployed, monkeypatch, file):
    with (deployed.folder / file).open("a") as edited:
        edited.write("// edited\n")
    deployed.edit_manifest(neve="0.0.1")
    with pytest.raises(BuildError, match=f"is stale.*from neve 0.0.1, and this is {__version__}"):
        deployed.load()
    assert "is stale" in deployed.neve("verify", deployed.bundle, code=1)
    assert "1 for sm_90a (stale)" in deployed.neve("list")
    monkeypatch.setenv("NEVE_JIT", "1")
    with pytest.warns(UserWarning, match="is stale"):
        assert deployed.load() == 1090


def test_a_current_module_from_an_earlier_release_loads(deployed):
    deployed.edit_manifest(neve="0.0.1", tvm_ffi="0.1.0", a_later_field=1)
    assert deployed.load() == 1090


def test_the_stored_keys_of_format_1_stay_as_they_are(tmp_path):
    (tmp_path / "k.cu").write_bytes(b'#include "a.h"')
    (tmp_path / "a.h").write_bytes(b"int a;")
    digests = [hashlib.sha256(text).hexdigest() for text in (b'#include "a.h"', b"int a;")]
    flags = "-std=c++20 -O3 -Xcompiler=-fPIC,-fvisibility=hidden -gencode=arch=compute_80,code=sm_80"
    stored = json.dumps([digests, [*flags.split(), "-DNEVE_ARCH=80", "-DNEVE_HOPPER=0"], [], []])
    recipe = Kernel("k", tmp_path / "k.cu").recipe({}, choose_target((8, 0)))
    assert recipe.source_key() == hashlib.sha256(stored.encode()).hexdigest()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda p: os.truncate(module_of(p), 5000), r"wide-sm_90a-\w+\.so is damaged"),
        (lambda p: shutil.copy(sys.executable, module_of(p)), r"wide-sm_90a-\w+\.so is damaged"),
        (lambda p: module_of(p).unlink(), r"cannot read .*wide-sm_90a"),
        (lambda p: next(p.bundle.glob("*libcudart*")).write_text("x"), r"libcudart\.so\.99 is damaged"),
        (lambda p: os.truncate(p.bundle / "manifest.json", 100), r"manifest\.json is damaged"),
        (lambda p: (p.bundle / "manifest.json").write_text('{"name": "an app"}'), r"manifest\.json is damaged, or not"),
        (lambda p: (p.bundle / "manifest.json").write_text('{"format": 2}'), r"manifest\.json has format 2"),
        (lambda p: (p.bundle / "manifest.json").unlink(), r"\$bundle is not a bundle"),
        (lambda p: p.edit_manifest(file="../kernel.so"), r"manifest\.json is damaged.*not the name of a file"),
        (lambda p: p.edit_manifest(tvm_ffi="0.2.0"), r"manifest\.json .* tvm-ffi 0\.2\.0, but this is 0\.1\."),
        (lambda p: p.edit_manifest(neve="99.0"), f"neve 99.0, but this is {__version__}"),
        (lambda p: p.edit_manifest(platform="ppc64le"), "is for ppc64le, but this is"),
    ],
)
def test_what_is_damaged_or_foreign_is_named_and_never_opened(deployed, monkeypatch, damage, message):
    damage(deployed)
    monkeypatch.setenv("NEVE_JIT", "1")
    monkeypatch.setattr("neve.build.loader._open", lambda *_: pytest.fail("it was opened"))
    with pytest.raises(BuildError, match=message) as error:
        deployed.load()
    assert str(error.value).removeprefix("NEVE_BUNDLE_PATH: ") in deployed.neve("verify", deployed.bundle, code=1)


JSON = st.recursive(
    st.none() | st.integers() | st.text(), lambda x: st.lists(x) | st.dictionaries(st.text(), x), max_leaves=5
)


@settings(database=None, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(data=st.data())
def test_any_manifest_is_read_or_refused_by_name(deployed, tmp_path, data):
    text = (deployed.bundle / "manifest.json").read_bytes()
    manifest = json.loads(text)
    holder = data.draw(st.sampled_from([manifest, manifest["modules"][0]]))
    holder[data.draw(st.sampled_from(sorted(holder)))] = data.draw(JSON)
    cut = data.draw(st.integers(0, len(text)))
    for content in (json.dumps(manifest).encode(), text[:cut] + data.draw(st.binary(max_size=3)) + text[cut + 1 :]):
        (tmp_path / "manifest.json").write_bytes(content)
        try:
            assert all(isinstance(entry, Entry) and "/" not in entry.file for entry in read_manifest(tmp_path))
        except BuildError as error:
            assert str(tmp_path / "manifest.json") in str(error)


@pytest.mark.parametrize(
    ("library", "flag", "message"),
    [
        ("libtorch_cpu.so", "", "needs libtorch_cpu.so"),
        ("libpython3.12.so.1.0", "", "needs libpython3.12"),
        ("libcuda.so", "", "needs libcuda.so"),
        ("libcuda.so.1", "-Wl,-rpath,cuda/lib/stubs", "stub on its run path"),
    ],
)
def test_verify_refuses_a_module_that_needs_what_it_must_not(project, tmp_path, library, flag, message):
    subprocess.run(
        ["g++", "-shared", "-x", "c", os.devnull, f"-Wl,-soname,{library}", "-o", tmp_path / library], check=True
    )
    flags = ["-Wl,--no-as-needed", str(tmp_path / library), *flag.split()]
    project.file.write_text(KERNELS.replace('archs="9.0a"', f"link_flags={flags}"))
    project.build("--arch", "9.0", "--only", "hopper_only")
    assert message in project.neve("verify", project.bundle, code=1)


def test_rebuilding_finds_a_module_that_its_sources_do_not_give(deployed, toolkit):
    toolkit.before_compiling('set -- "$@" -O0')
    (toolkit.home / "version").write_text("99.2.0")
    toolchain._find_toolchain.cache_clear()
    deployed.neve("verify", deployed.bundle)
    printed = deployed.neve("verify", "--rebuild", deployed.bundle, code=1)
    assert "differs from a new build" in printed and "nvcc 99.0.1" in printed and "nvcc 99.2.0" in printed


def test_a_linked_library_is_listed_and_found_among_nvidias_wheels(project, toolkit, tmp_path, monkeypatch):
    library = toolkit.home / "lib/libcufancy.so.7"
    command = ["g++", "-shared", "-fPIC", "-x", "c", "-", f"-Wl,-soname,{library.name}", "-o", library]
    subprocess.run(command, input=b"int fancy() { return 42; }", check=True)
    (project.folder / "kernel.cu").write_text('extern "C" int fancy();\n#define VALUE fancy()\n' + SOURCE)
    project.file.write_text(KERNELS.replace("variants=", "libraries='cufancy', variants="))
    project.bundle = tmp_path / "bundle"
    project.build("--only", "wide", "--arch", str(choose_target(None).arch))
    assert library.name in read_manifest(project.bundle)[0].libraries

    program = """import runpy; from neve.build.target import choose_target
sys.path.append(sys.argv[2])
print(runpy.run_path(sys.argv[1])["WIDE"].load_for(choose_target(None), {"width": 1, "kind": "a"}).value())"""
    assert run_python(program, project.file, tmp_path) == "42"
    shutil.move(toolkit.home, shutil.copytree(project.folder / "outside", tmp_path / "nvidia") / "cu99")
    monkeypatch.setenv("NEVE_BUNDLE_PATH", str(project.bundle))
    monkeypatch.setenv("NEVE_JIT", "0")
    assert run_python(program, project.file, tmp_path) == "42"


def test_a_record_of_a_run_builds_exactly_what_it_used(project, tmp_path, monkeypatch):
    monkeypatch.setenv("NEVE_RECORD", str(record := tmp_path / "used"))
    project.load(width=2), project.load(width=2), project.load((8, 6))
    project.build("--from", record)
    assert project.contents() == ["wide[width=1, kind=a] for sm_86", "wide[width=2, kind=a] for sm_90a"]
    shutil.rmtree(project.bundle)
    project.build("--from", record, "--arch", "8.0", "--only", "*width=2*")
    assert project.contents() == ["wide[width=2, kind=a] for sm_80"]


def test_a_record_may_be_edited_by_hand(project, tmp_path, monkeypatch):
    monkeypatch.setenv("NEVE_ARCHS", "8.9")
    record = tmp_path / "used"
    record.write_bytes(
        "\ufeff# ours\r\n\r\n wide[kind=a,width=2]\tfor  9.0 # why\r\nwide [ width = 1, kind=a ]".encode()
    )
    project.build("--from", record)
    assert project.contents() == ["wide[width=1, kind=a] for sm_89", "wide[width=2, kind=a] for sm_90a"]
    for text, message in (
        ("\nwide[width=3]", "line 2: there is no variant"),
        ("hopper_only for x", "line 1: 'x'"),
        ("#", "no variant"),
    ):
        record.write_text(text)
        assert message in project.build("--from", record, code=1)


@pytest.mark.checkout
def test_an_installed_wheel_is_found(project, tmp_path, monkeypatch):
    wheels = []
    for project.bundle in (tmp_path / "one", tmp_path / "two"):
        project.build("--wheel", "--name", "Our.Kernels", "--arch", "9.0")
        wheels += project.bundle.glob(f"our_kernels-{__version__}-py3-none-linux_*.whl")
    assert wheels[0].read_bytes() == wheels[1].read_bytes()
    install = [sys.executable, "-m", "pip", "install", "--no-index", "--target", tmp_path / "site", wheels[0]]
    subprocess.run(install, check=True, capture_output=True)
    monkeypatch.syspath_prepend(tmp_path / "site")
    monkeypatch.setenv("NEVE_JIT", "0")
    assert project.load(width=2) == 2090


def test_builds_that_share_a_folder_all_land(project):
    command = [sys.executable, "-m", "neve.build", "build", "--kernels", project.file, "--out", project.bundle]
    project.build("--only", "hopper_only", "--arch", "9.0")
    builds = [subprocess.Popen([*command, "--only", "wide", "--arch", arch]) for arch in ("8.0", "8.6", "8.9", "9.0")]
    assert [build.wait() for build in builds] == [0] * 4 and len(project.contents()) == 9
    project.neve("verify", project.bundle)


def test_forty_files_never_run_more_compilers_than_the_limit(project, toolkit, tmp_path, monkeypatch):
    project.file.write_text(
        KERNELS.replace("[1, 2]", "range(10)").replace(
            'HERE / "kernel.cu", v', '[HERE / "kernel.cu", *[HERE / "outside/base.h"] * 3], v'
        )
    )
    (running := tmp_path / "running").mkdir()
    toolkit.before_compiling(
        f"touch {running}/$$; ls {running} | wc -l >> {tmp_path}/counts; sleep 0.05; rm {running}/$$"
    )
    monkeypatch.setattr(jobs, "_memory_bytes", lambda: 3 * jobs.BYTES_PER_JOB)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    project.build("--arch", "9.0", "--only", "wide")
    counts = list(map(int, (tmp_path / "counts").read_text().split()))
    assert len(counts) == 40 and 1 < max(counts) <= 3


@pytest.mark.parametrize("listed", [True, False], ids=["this release's manifest", "0.1.0's"])
def test_a_changed_header_counts_while_another_folder_is_absent(deployed, listed):
    (second := deployed.folder / "second").mkdir()
    (second / "more.h").write_text("#define MORE 1\n")
    (deployed.folder / "outside/base.h").write_text("#include <more.h>\n#define BASE 1000 * MORE\n")
    deployed.file.write_text(KERNELS.replace('HERE / "outside")', '[HERE / "outside", HERE / "second"])'))
    deployed.build("--arch", "9.0", "--only", "wide[width=1*")
    shutil.rmtree(deployed.folder / "outside")
    if listed:
        deployed.neve("verify", deployed.bundle)
    else:
        deployed.edit_manifest(headers=[])
    (second / "more.h").write_text("#define MORE 2\n")
    assert "is stale" in deployed.neve("verify", deployed.bundle, code=1)


def test_a_manifest_of_the_first_release_loads(deployed):
    manifest = json.loads((deployed.bundle / "manifest.json").read_text())
    del manifest["modules"][0]["headers"]
    (deployed.bundle / "manifest.json").write_text(json.dumps(manifest))
    assert deployed.load() == 1090


def test_the_target_that_is_served_is_the_bundles(deployed):
    deployed.build("--arch", "8.0", "--only", "wide[width=1*")
    kernel, ada = runpy.run_path(str(deployed.file))["WIDE"], choose_target((8, 9))
    served = [kernel.served_target(ada, {"width": width, "kind": "a"}) for width in (1, 2)]
    assert list(map(str, served)) == ["sm_80", "sm_89"]


@pytest.mark.parametrize("wheel", [[], ["--wheel"]])
def test_a_folder_that_cannot_be_written_is_refused_before_anything_compiles(project, toolkit, wheel):
    assert "cannot write to /proc/kernels" in project.neve("build", "--out", "/proc/kernels", *wheel, code=1)
    assert not toolkit.calls


def test_a_first_build_that_was_killed_while_writing_can_be_run_again(deployed):
    (deployed.bundle / "manifest.json").rename(deployed.bundle / f"{'a' * 32}.part")
    deployed.build("--arch", "9.0", "--only", "wide")
    assert deployed.load() == 1090


def test_an_empty_bundle_does_not_verify(deployed):
    (deployed.bundle / "manifest.json").write_text('{"format": 1, "modules": []}')
    assert "holds no module" in deployed.neve("verify", deployed.bundle, code=1)


@pytest.mark.parametrize("name", ["file", "target", "flags", "neve", "platform"])
def test_a_huge_field_is_not_echoed_and_a_huge_manifest_is_not_read(deployed, name):
    deployed.edit_manifest(**{name: "x" * 6_000_000})
    assert len(deployed.neve("verify", deployed.bundle, code=1)) < 1000
    os.truncate(deployed.bundle / "manifest.json", 1 << 33)
    assert "a manifest may have at most" in deployed.neve("verify", deployed.bundle, code=1)


def test_a_record_whose_last_line_was_left_open_stays_readable(project, tmp_path, monkeypatch):
    monkeypatch.setenv("NEVE_RECORD", str(record := tmp_path / "used"))
    record.write_text("hopper_only for sm_90a # by hand")
    project.load()
    project.build("--from", record)
    assert project.contents() == ["hopper_only for sm_90a", "wide[width=1, kind=a] for sm_90a"]
