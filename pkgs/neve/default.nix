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
  packaging,
  rich,
  torch,

  # the JIT's toolchain
  cudaPackages,
  neve-cuda-home,
  pkgs,

  # An argument of this package, as setting config.cudaCapabilities rebuilds torch.
  cudaCapabilities ?
    if config.cudaCapabilities or [ ] != [ ] then
      config.cudaCapabilities
    else
      (lib.importJSON ../../src/neve/build/packaged.json).archs,
}:

let
  inherit (lib.importTOML ../../pyproject.toml) project;

  capabilities = lib.partition (capability: lib.versionAtLeast capability "8.0") cudaCapabilities;
  tooOld = "neve needs compute capability 8.0 or later, but cudaCapabilities lists ${toString capabilities.wrong}";
  served =
    if capabilities.right == [ ] then
      throw "${tooOld} only"
    else
      lib.warnIf (capabilities.wrong != [ ]) tooOld capabilities.right;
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
    "neve.ops.attention.paged_attention"
  ];

  passthru = {
    cudaCapabilities = served;
    cudaHome = neve-cuda-home.override { inherit cudaPackages; };

    tests.cpu = callPackage ./pytest.nix {
      neve = finalAttrs.finalPackage;
      suite = "cpu-tests";
      markers = "not gpu and not model and not nix and not checkout";
      require = "nvcc";
    };

    gpuCheck = callPackage ./pytest.nix {
      neve = finalAttrs.finalPackage;
      suite = "gpu-check";
      markers = "gpu and curated";
      require = "gpu";
      requiredSystemFeatures = [ "cuda" ];
    };
  };

  meta = {
    inherit (project) description;
    license = lib.licenses.asl20;
    mainProgram = "neve";
    platforms = lib.platforms.linux;
  };
})
