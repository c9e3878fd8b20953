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
  ninja,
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
  # Without it there are only the prebuilt kernels, and neither nvcc nor gcc is in the closure.
  withJit ? true,
}:

let
  inherit (lib.importTOML ../../pyproject.toml) project;
in
buildPythonPackage (finalAttrs: {
  pname = project.name;
  inherit (project) version;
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
        bundles = finalAttrs.passthru.kernels;
      }
      // lib.optionalAttrs withJit {
        cuda_home = finalAttrs.passthru.cudaHome;
        # The one compiler that this nvcc is known to accept.
        cxx = lib.getExe' cudaPackages.backendStdenv.cc "c++";
        # Python's ninja package is a stub without the program.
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
    ninja
    numpy
    packaging
    rich
    torch
  ];

  # Modules are compiled against the tvm-ffi that loads them, and use only its C interface.
  pythonRelaxDeps = [ "apache-tvm-ffi" ];

  # ninja's setup hook comes along with it, but is for run time here.
  dontUseNinjaBuild = true;
  dontUseNinjaInstall = true;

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
    kernels = neve-kernels.override {
      inherit cudaPackages;
      inherit (finalAttrs.passthru) cudaCapabilities;
    };

    inherit
      (import ./checks.nix {
        inherit lib callPackage cudaPackages;
        inherit (pkgs) ninja;
        neve = finalAttrs.finalPackage;
      })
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
