{
  lib,
  buildPythonPackage,
  callPackage,
  config,

  # build-system
  setuptools,

  # dependencies
  apache-tvm-ffi,
  click,
  filelock,
  numpy,
  packaging,
  rich,
  torch,

  # the kernels, and the JIT's toolchain
  cudaPackages,
  neve-cuda-home,
  neve-kernels,
  pkgs,

  # See pkgs/capabilities.nix.
  cudaCapabilities ? null,
  # The families that are prebuilt. By default all.
  kernelFamilies ? null,
  # Without it there are only the prebuilt kernels, and neve itself names neither nvcc nor gcc.
  withJit ? true,
}:

let
  inherit (lib.importTOML ../../pyproject.toml) project;

  # Earlier releases lack `cudaPackages.cccl`, and have an older tvm-ffi than neve was tested with.
  oldestNixpkgs = "26.11";
  version =
    lib.throwIfNot (lib.versionAtLeast lib.trivial.release oldestNixpkgs)
      "neve needs nixpkgs ${oldestNixpkgs} or later, not ${lib.trivial.release}"
      project.version;
in
buildPythonPackage (finalAttrs: {
  pname = project.name;
  inherit version;
  pyproject = true;

  src = lib.fileset.toSource {
    root = ../..;
    fileset = lib.fileset.unions [
      ../../LICENSE
      ../../README.md
      ../../pyproject.toml
      ../../src/neve
    ];
  };

  postPatch =
    let
      settings = {
        archs = finalAttrs.passthru.cudaCapabilities;
      }
      // lib.optionalAttrs (kernelFamilies != [ ]) { bundles = finalAttrs.passthru.kernels; }
      // lib.optionalAttrs withJit {
        cuda_home = finalAttrs.passthru.cudaHome;
        inherit (finalAttrs.passthru) cxx;
        ninja = lib.getExe pkgs.ninja;
      };
    in
    ''
      echo ${lib.escapeShellArg (builtins.toJSON settings)} > src/neve/build/packaged.json
    '';

  build-system = [ setuptools ];

  dependencies = [
    apache-tvm-ffi
    click
    filelock
    numpy
    packaging
    rich
    torch
  ];

  # Modules are compiled against the tvm-ffi that loads them, and use only its C interface.
  pythonRelaxDeps = [ "apache-tvm-ffi" ];

  # Python's ninja is a stub without the program, and its hook would take over the build phase of every dependant.
  pythonRemoveDeps = [ "ninja" ];

  # The usual wrapper puts the bare interpreter first on PATH, where `neve run -- python` would find it.
  dontWrapPythonPrograms = true;
  postFixup = ''
    buildPythonPath "$out $pythonPath"
    patchPythonScript $out/bin/neve
  '';

  # Template-heavy kernels hold undefined functions that are never called. bindnow resolves every symbol as a
  # module loads, so it refuses them. This covers the derivations and shells that inherit it; anywhere else the
  # JIT's own `-z lazy` does.
  hardeningDisable = [ "bindnow" ];

  pythonImportsCheck = [
    "neve.build"
    "neve.cli"
    "neve.ops.attention.paged"
  ];

  passthru = {
    inherit withJit;
    cudaCapabilities = import ../capabilities.nix { inherit lib config; } cudaCapabilities;
    cudaHome = neve-cuda-home.override { inherit cudaPackages; };
    cxx = callPackage ../cxx.nix { inherit cudaPackages; };
    kernels = neve-kernels.override {
      inherit cudaPackages kernelFamilies;
      inherit (finalAttrs.passthru) cudaCapabilities;
    };

    inherit
      (import ./checks.nix {
        inherit lib callPackage cudaPackages;
        inherit (pkgs) ninja;
        neve = finalAttrs.finalPackage;
      })
      benchmark
      gpuCheck
      memcheck
      tests
      ;
  };

  meta = {
    inherit (project) description;
    license = lib.licenses.asl20;
    mainProgram = "neve";
    platforms = lib.platforms.linux;
  };
})
