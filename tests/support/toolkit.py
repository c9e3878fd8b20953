"""A CUDA toolkit whose nvcc is a script around g++, so that the build system is tested in milliseconds."""

import os
import shutil
import subprocess
import sys

_BASH = shutil.which("bash")
_NVCC = """
home=$(dirname "$(dirname "$(readlink -f "$0")")")
case $1 in
  --version) echo "Cuda compilation tools, V$(cat "$home/version")"; exit ;;
  --list-gpu-code) cat "$home/gpus"; exit ;;
  --help) exit ;;
  --dryrun) echo "#\\$ TOP=$home/bin/.." >&2; exit ;;
esac
echo "$*" >> "$home/calls"
[ -f "$home/before-compiling" ] && . "$home/before-compiling"
for argument; do
  case $argument in -ccbin=* | -gencode=* | -X* | --*) ;; *) kept+=("$argument") ;; esac
done
exec g++ -fPIC -x c++ "${kept[@]}"
"""

# Exports `value()`, which returns the constant VALUE.
SOURCE = """
#include <tvm/ffi/c_api.h>
extern "C" TVM_FFI_DLL_EXPORT int __tvm_ffi_value(void*, void*, int, TVMFFIAny* result) {
  result->type_index = kTVMFFIInt;
  result->v_int64 = VALUE;
  return 0;
}
"""


def write_script(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    # Nix's sandbox has no /bin/bash.
    path.write_text(f"#!{_BASH}\n{text}")
    path.chmod(0o755)
    return path


class StubToolkit:
    # No real runtime has this major version, so the stub cannot be mistaken for one in this process.
    def __init__(self, home, version="99.0.1", include="include", lib="lib"):
        self.home = home
        self.nvcc = write_script(home / "bin/nvcc", _NVCC)
        (home / "version").write_text(version)
        (home / "gpus").write_text("sm_75 sm_80 sm_86 sm_89 sm_90 sm_120")
        (home / "calls").touch()
        (home / include).mkdir(parents=True)
        (home / include / "cuda_runtime.h").touch()
        (home / lib).mkdir(parents=True)
        name = f"libcudart.so.{version.split('.')[0]}"
        self.runtime = home / lib / name
        command = ["g++", "-shared", "-fPIC", "-x", "c", "-", f"-Wl,-soname,{name}", "-o", self.runtime]
        subprocess.run(command, input=b"int stubRuntimeVersion() { return 99; }", check=True)

    def write_driver(self):
        """The folder of a libcuda.so.1 that runs this toolkit and sees no GPU."""
        text = b"int cuDriverGetVersion(int* v) { *v = 99000; return 0; } int cuInit(int flags) { return 100; }"
        (folder := self.home / "driver").mkdir()
        subprocess.run(
            ["g++", "-shared", "-fPIC", "-x", "c", "-", "-o", folder / "libcuda.so.1"], input=text, check=True
        )
        return folder

    @property
    def calls(self):
        return (self.home / "calls").read_text().splitlines()

    def before_compiling(self, commands):
        (self.home / "before-compiling").write_text(commands)


def start_python(program, *arguments, **options):
    """A new interpreter in which torch cannot be imported."""
    command = [sys.executable, "-c", f"import sys; sys.modules['torch'] = None\n{program}", *map(os.fspath, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options)


def run_python(program, *arguments, **options):
    process = start_python(program, *arguments, **options)
    output, errors = process.communicate(timeout=120)
    assert process.returncode == 0, errors
    return output.strip()
