"""Real Nix with a private store, and an offline stand-in for nixpkgs made from this Python environment."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[2]

PYTHON_PACKAGES = [
    *("apache-tvm-ffi", "click", "filelock", "ninja", "packaging", "rich", "torch"),
    *("build", "hypothesis", "mypy", "numpy", "pip", "pytest", "pytest-timeout", "pytest-xdist", "setuptools"),
    *("diffusers", "expecttest", "jax", "ml-dtypes", "safetensors", "transformers"),
]
# nixpkgs' components, and the wheels of NVIDIA's that hold the same files.
CUDA_COMPONENTS = {
    "cccl": ["nvidia-cuda-cccl"],
    "cuda_crt": ["nvidia-cuda-crt"],
    "cuda_cudart": ["nvidia-cuda-runtime"],
    "cuda_cuobjdump": ["nvidia-cuda-cuobjdump"],
    "cuda_nvdisasm": ["nvidia-cuda-nvdisasm"],
    "cuda_nvcc": ["nvidia-cuda-nvcc", "nvidia-nvvm"],
}
# Without /usr/local, so that CUDA can come through the join alone.
HOST_PATHS = "/bin /lib /lib64 /usr/bin /usr/lib /usr/lib64 /usr/include /usr/libexec /usr/share /etc/alternatives"


class Nix:
    def __init__(self, folder):
        self.folder = folder
        settings = {
            "experimental-features": "nix-command flakes",
            "substituters": "",
            "flake-registry": "",
            "build-users-group": "",
            "store": folder / "store",
            "sandbox": "true",
            "sandbox-fallback": "false",
            "sandbox-paths": " ".join(f"{path}?" for path in [*HOST_PATHS.split(), "/etc/ld.so.cache"]),
            "system-features": "big-parallel",
            "max-jobs": "auto",
        }
        (folder / "nix.conf").write_text("".join(f"{name} = {value}\n" for name, value in settings.items()))
        self.environment = {"PATH": os.environ["PATH"], "HOME": str(folder), "NIX_CONF_DIR": str(folder)}

        # A copy, which holds what git would hand to Nix, committed or not.
        self.project = folder / "project"
        listed = subprocess.check_output(["git", "ls-files", "-zco", "--exclude-standard"], cwd=ROOT, text=True)
        _gather(self.project, {name: ROOT / name for name in listed.split("\0")})
        self.nixpkgs = shutil.copytree(Path(__file__).with_name("nixpkgs"), folder / "nixpkgs")
        (self.nixpkgs / "host.json").write_text(json.dumps(self._describe_host()))

    def __call__(self, *arguments, check=True, first_on_path=None):
        path = os.pathsep.join(filter(None, [first_on_path and str(first_on_path), self.environment["PATH"]]))
        finished = subprocess.run(
            ["nix", "--offline", *arguments],
            cwd=self.project,
            env=self.environment | {"PATH": path},
            capture_output=True,
            errors="replace",
        )
        assert finished.returncode == 0 or not check, finished.stdout + finished.stderr[-8000:]
        return finished

    def flake(self, command, *arguments, **options):
        """A command on the untouched flake, with the stand-in for its input."""
        override = ["--override-input", "nixpkgs", f"path:{self.nixpkgs}", "--no-write-lock-file"]
        return self(*command.split(), "--print-build-logs", *override, *arguments, **options)

    def evaluate(self, expression, *, config="", release="26.11", check=True):
        """With `pkgs` as a user of the overlay has it."""
        pkgs = f"""import ../nixpkgs {{
          system = "x86_64-linux"; release = "{release}";
          overlays = [ (import ./overlays {{ }}) (import ./overlays/engines.nix) ];
          config = {{ cudaSupport = true; allowUnfreePredicate = _: true; {config} }};
        }}"""
        return self("eval", "--impure", "--json", "--expr", f"let pkgs = {pkgs}; in {expression}", check=check)

    def real_path(self, store_path):
        return self.folder / "store" / store_path.strip().lstrip("/")

    def _add(self, name, files):
        staged = self.folder / "staging" / name
        _gather(staged, files)
        for bytecode in staged.rglob("*.pyc"):
            _stop_checking_source(bytecode)
        path = self("store", "add", str(staged)).stdout.strip()
        shutil.rmtree(staged)
        return path

    def _describe_host(self):
        # The sandbox sees /usr, not this interpreter, so the packages need the system's of the same version.
        python = "/usr/bin/python{}.{}".format(*sys.version_info)
        assert Path(python).exists(), f"the stand-in for nixpkgs needs {python}"
        cuda = {}
        for component, wheels in CUDA_COMPONENTS.items():
            files = {name.split("/", 2)[2]: file for wheel in wheels for name, file in _files(wheel, "nvidia/").items()}
            if static := {name: files.pop(name) for name in list(files) if name.endswith(".a")}:
                cuda[f"{component}_static"] = self._add(f"{component}-static", static)
            cuda[component] = self._add(component, files)

        packages, wanted = {}, list(PYTHON_PACKAGES)
        for name in wanted:
            if name not in packages:
                packages[name] = {"path": self._add(name, _files(name)), "requires": _requirements(name)}
                wanted += packages[name]["requires"]
        # What the overlay fetches, so that its digest is checked too.
        wanted_wheel = f"jax-tvm-ffi=={metadata.version('jax-tvm-ffi')}"
        download = [
            sys.executable,
            "-m",
            "pip",
            "download",
            "--no-deps",
            "--dest",
            self.folder / "wheels",
            wanted_wheel,
        ]
        subprocess.run(download, check=True, capture_output=True)
        self("store", "add", "--mode", "flat", str(next((self.folder / "wheels").iterdir())))
        scripts = Path(sysconfig.get_path("scripts"))
        return {
            "python": python,
            # One variant of each family, to keep the run short. `make test-compile` has every kernel.
            "environment": {"NEVE_BUILD_SAMPLES": "1", "PYTEST_ADDOPTS": "-p tests.nix.thinning"},
            "pythonPackages": packages,
            "cuda": cuda,
            "cudaVersion": ".".join(metadata.version("nvidia-cuda-nvcc").split(".")[:2]),
            "programs": {name: self("store", "add", str(scripts / name)).stdout.strip() for name in ("ninja", "ruff")},
        }


def _gather(folder, files):
    folder.mkdir(parents=True)
    for name, source in files.items():
        if source.is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(source, folder / name)


def _stop_checking_source(bytecode):
    """The store resets times, after which every process would compile torch anew. The flag is PEP 552's."""
    with bytecode.open("r+b") as file:
        file.seek(4)
        file.write(b"\x01")


def _files(distribution, prefix=""):
    names = [file for file in metadata.files(distribution) if str(file).startswith(prefix) and ".." not in file.parts]
    return {str(name): Path(name.locate()) for name in names}


def _requirements(distribution):
    listed = map(Requirement, metadata.requires(distribution) or [])
    return [canonicalize_name(r.name) for r in listed if not r.marker or r.marker.evaluate({"extra": ""})]
