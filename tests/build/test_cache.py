import errno
import os
import shutil
import signal
import time
from pathlib import Path

import filelock
import pytest

from neve.build import BuildError, Kernel, toolchain
from neve.build.cache import cache_dir
from tests.support.toolkit import run_python, start_python, write_script

pytestmark = pytest.mark.usefixtures("toolkit")

LOAD = "from neve.build import Kernel; print(Kernel('k', sys.argv[1]).load().value())"


def load(source, **options):
    toolchain._find_toolchain.cache_clear()
    return Kernel("k", source, **options).load().value()


def modules():
    return list(cache_dir().rglob("*.so"))


def test_contents_flags_and_compilers_decide_a_rebuild(source, toolkit):
    header = source.with_name("value.h")
    assert load(source) == 1
    header.write_text("#define VALUE 2\n")
    os.utime(header, (0, 0))
    assert (load(source), len(toolkit.calls)) == (2, 2)
    assert (load(source, flags="-DOTHER"), len(toolkit.calls)) == (2, 3)
    (toolkit.home / "version").write_text("99.1.0")
    assert (load(source), len(toolkit.calls)) == (2, 4)
    (toolkit.home / "include/cuda_runtime.h").write_text("// patched")
    assert (load(source), len(toolkit.calls)) == (2, 5)


def test_paths_times_spellings_and_unused_headers_do_not(source, toolkit, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("neve.build.kernel.current_gpu", lambda: None)
    monkeypatch.setenv("NEVE_ARCHS", "8.0;9.0a")
    load(source)
    capsys.readouterr()
    moved = shutil.copytree(source.parent, tmp_path / "elsewhere", copy_function=shutil.copy)
    (moved / "unused.h").write_text("#error")
    monkeypatch.setenv("NEVE_ARCHS", "sm_90, 80")
    assert (load(moved / source.name), len(toolkit.calls), capsys.readouterr().err) == (1, 1, "")


@pytest.mark.parametrize(
    "text", ["\ufeff#include <a.h>\r\n", '  #  include"a.h" // why\n', "#if 1\n#include <a.h>\n#endif\n"]
)
def test_includes_are_followed_however_they_are_written(source, text):
    source.with_name("value.h").write_bytes(text.encode())
    source.with_name("a.h").write_text('#pragma once\n#include "a.h"\n#include "../sources/b.h"\n')
    for value in (3, 4):
        source.with_name("b.h").write_text(f"#define VALUE {value}\n")
        assert load(source, include_dirs=source.parent) == value


def test_a_source_that_changes_during_the_build_is_not_published(source, toolkit):
    toolkit.before_compiling(f"echo '#define VALUE 2' > {source.with_name('value.h')}")
    with pytest.raises(BuildError, match="changed while it was compiling"):
        load(source)
    assert not modules()


def test_a_damaged_module_is_rebuilt_and_never_loaded(source, toolkit):
    run_python(LOAD, source)
    (module,) = modules()
    os.truncate(module, module.stat().st_size // 2)
    assert (run_python(LOAD, source), len(toolkit.calls)) == ("1", 2)
    assert (run_python(LOAD, source), len(toolkit.calls)) == ("1", 2)


@pytest.mark.parametrize("phase", ["compiling", "linking"])
def test_a_killed_build_blocks_and_spoils_nothing(source, toolkit, tmp_path, monkeypatch, phase):
    started, resume, ended = (tmp_path / name for name in ("started", "resume", "ended"))
    # The first build stalls, outlives its parent, and then writes rubbish.
    stall = f"""if mkdir {started} 2> /dev/null; then
        for _ in $(seq 600); do [ -e {resume} ] || sleep 0.05; done; echo bad | tee unit0.o module.so > {ended}; exit
    fi"""
    linker = write_script(
        tmp_path / "c++", f'[ $1 = -shared ] && {stall if phase == "linking" else ":"}\nexec g++ "$@"'
    )
    toolkit.before_compiling(stall if phase == "compiling" else "")
    monkeypatch.setenv("CXX", str(linker))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    with start_python(LOAD, source) as victim:
        wait_for(started)
        victim.send_signal(signal.SIGKILL)
    assert run_python(LOAD, source) == "1"
    resume.touch()
    wait_for(ended)
    assert (run_python(LOAD, source), len(toolkit.calls)) == ("1", 2)


def wait_for(path):
    deadline = time.monotonic() + 60
    while not path.exists():
        assert time.monotonic() < deadline, f"{path.name} never appeared"
        time.sleep(0.02)


@pytest.mark.parametrize("compiles", [True, False])
def test_many_processes_and_threads_share_one_build(source, toolkit, compiles):
    toolkit.before_compiling("sleep 1" if compiles else "echo no good; exit 1")
    program = """
from concurrent.futures import ThreadPoolExecutor
from neve.build import Kernel
import tvm_ffi
kernel = Kernel("k", sys.argv[1])
print(flush=True); input()
with ThreadPoolExecutor(2) as pool:
    for load in [pool.submit(kernel.load) for _ in range(2)]:
        print("no good" in str(load.exception()) if load.exception() else load.result().value())
"""
    processes = [start_python(program, source, stdin=-1) for _ in range(8)]
    for process in processes:
        process.stdout.readline()
    for process in processes:
        print(file=process.stdin, flush=True)
    results = [word for process in processes for word in process.communicate(timeout=120)[0].split()]
    assert results == ["1" if compiles else "True"] * 16
    assert (len(toolkit.calls), len(modules())) == ((1, 1) if compiles else (16, 0))


@pytest.mark.parametrize("code", [errno.EEXIST, errno.ENOSPC])
def test_a_module_that_cannot_be_published_is_still_loaded(source, monkeypatch, capsys, code):
    def refuse(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(Path, "replace", refuse)
    assert load(source) == 1
    assert os.strerror(code) in capsys.readouterr().err
    assert {file.name for file in cache_dir().rglob("*") if file.is_file()} <= {"lock"}


def test_locks_only_save_work(source, monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(filelock.FileLock, "acquire", refuse)
    assert load(source) == 1 and len(modules()) == 1


def test_the_cache_folder(monkeypatch):
    monkeypatch.setenv("HOME", "/home/ada")
    for override, xdg, expected in [
        ("~/k", "/x", "/home/ada/k"),
        ("", "/x", "/x/neve"),
        ("", "", "/home/ada/.cache/neve"),
    ]:
        monkeypatch.setenv("NEVE_CACHE_DIR", override)
        monkeypatch.setenv("XDG_CACHE_HOME", xdg)
        assert cache_dir() == Path(expected)
    monkeypatch.delenv("HOME")
    monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)
    with pytest.raises(BuildError, match="set NEVE_CACHE_DIR"):
        cache_dir()


def test_an_unwritable_cache_names_the_override(source, monkeypatch):
    monkeypatch.setenv("NEVE_CACHE_DIR", str(source / "cache"))
    with pytest.raises(BuildError, match=r"cannot write to the kernel cache .*set NEVE_CACHE_DIR"):
        load(source)


def test_a_process_that_waits_for_a_build_says_for_whom(source, toolkit, tmp_path):
    started, resume = tmp_path / "started", tmp_path / "resume"
    toolkit.before_compiling(f"touch {started}; for _ in $(seq 600); do [ -e {resume} ] || sleep 0.05; done")
    with start_python(LOAD, source) as builder:
        wait_for(started)
        with start_python("sys.stderr = sys.stdout\n" + LOAD, source) as waiter:
            said = waiter.stdout.readline()
            resume.touch()
    assert said.startswith(f"neve: waiting for process {builder.pid} on ") and "compiling k for sm_" in said


@pytest.mark.parametrize("flags", [["-I{}"], ["-I", "{}"], ["--include-path={}"], ["-isystem", "{}"]], ids=" ".join)
def test_headers_in_a_folder_that_a_flag_names_count(source, tmp_path, flags):
    source.with_name("value.h").write_text("#include <a.h>\n")
    for value in (3, 4):
        (tmp_path / "a.h").write_text(f"#define VALUE {value}\n")
        assert load(source, flags=[flag.format(tmp_path) for flag in flags]) == value


def test_a_header_that_a_macro_names_counts(source):
    source.with_name("value.h").write_text('#define NAME "a.h"\n#include NAME\n')
    for value in (3, 4):
        source.with_name("a.h").write_text(f"#define VALUE {value}\n")
        assert load(source) == value
