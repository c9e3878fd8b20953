# neve's own kernels, prebuilt.
{
  lib,
  callPackage,
  cudaPackages,

  cudaCapabilities ? null,
  # Folders of src/neve/ops. By default all.
  kernelFamilies ? null,
  revision ? "",
}:

let
  ops = ../src/neve/ops;
  families = builtins.filter (name: builtins.pathExists (ops + "/${name}/kernels.py")) (
    builtins.attrNames (builtins.readDir ops)
  );

  sourcesOf =
    family:
    lib.throwIfNot (builtins.elem family families) "neve has no family ${family}; it has ${toString families}" (
      lib.fileset.toSource {
        root = ops + "/${family}";
        fileset = lib.fileset.fileFilter (file: file.name == "kernels.py" || file.hasExt "cu" || file.hasExt "cuh") (
          ops + "/${family}"
        );
      }
    );
in
callPackage ./build-kernels.nix {
  name = "neve-kernels";
  inherit cudaCapabilities cudaPackages revision;
  parts = lib.genAttrs (if kernelFamilies == null then families else kernelFamilies) sourcesOf;
}
