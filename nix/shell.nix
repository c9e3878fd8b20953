# neve's dependencies and tools, with the checkout's own sources in place of the package.
{
  lib,
  clang-tools,
  cudaPackages,
  deadnix,
  git,
  mkShell,
  ninja,
  python3,
  ruff,
  statix,
}:

let
  inherit (python3.pkgs) neve;
  python = python3.withPackages (
    pythonPackages:
    neve.dependencies
    ++ import ../pkgs/neve/test-inputs.nix pythonPackages
    ++ [
      pythonPackages.mypy
      pythonPackages.pip
    ]
  );
in
(mkShell.override { stdenv = cudaPackages.backendStdenv; }) {
  packages = [
    clang-tools
    cudaPackages.cuda_cuobjdump
    cudaPackages.cuda_nvdisasm
    deadnix
    git
    ninja
    python
    ruff
    statix
  ];

  inherit (neve) hardeningDisable;

  env = {
    # Tells the Makefile to make no virtual environment.
    NEVE_PYTHON = lib.getExe' python "python";
  };

  # The compiler's own hook sets CXX, so this cannot be in `env`.
  shellHook = ''
    export CUDA_HOME=${neve.cudaHome} CXX=${neve.cxx}
    source ${../pkgs/host-driver.sh}
    export PYTHONPATH=$PWD/src''${PYTHONPATH:+:$PYTHONPATH}
  '';
}
