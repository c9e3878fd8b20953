# A kernel has the same bytes from a derivation, from the JIT and from the development shell.
{
  lib,
  callPackage,
  runCommandCC,

  neve,

  # What is rebuilt. By default the smallest family, for one capability.
  kernels ? neve.kernels.override {
    cudaCapabilities = [ "9.0" ];
    kernelFamilies = [ "recurrent" ];
  },
}:

let
  command = lib.getExe (neve.override { kernelFamilies = [ ]; });
  shell = callPackage ./shell.nix { };
  checkout = lib.fileset.toSource {
    root = ../.;
    fileset = ../src;
  };
in
runCommandCC "neve-one-toolchain" { inherit (shell) nativeBuildInputs; } ''
  export HOME=$TMPDIR MAX_JOBS=$NIX_BUILD_CORES

  # As on a user's machine, whose own toolkit and compiler must be left alone.
  env -i HOME="$HOME" CUDA_HOME=/usr/local/cuda CXX=clang++ ${command} verify --rebuild ${kernels} >> $out

  # Inside someone else's derivation, with its hardening.
  ${command} verify --rebuild ${kernels} >> $out

  cd ${checkout}
  ${shell.shellHook}
  python -m neve verify --rebuild ${kernels} >> $out
''
