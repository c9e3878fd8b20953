# neve's own kernels, prebuilt.
{
  lib,
  callPackage,
  cudaPackages,

  cudaCapabilities ? null,
}:

let
  ops = ../src/neve/ops;
  families = builtins.filter (name: builtins.pathExists (ops + "/${name}/kernels.py")) (
    builtins.attrNames (builtins.readDir ops)
  );
in
callPackage ./build-kernels.nix {
  name = "neve-kernels";
  inherit cudaCapabilities cudaPackages;
  kernelFiles = map (family: "${family}/kernels.py") families;

  src = lib.fileset.toSource {
    root = ops;
    fileset = lib.fileset.fileFilter (
      file: file.name == "kernels.py" || file.hasExt "cu" || file.hasExt "cuh"
    ) ops;
  };
}
