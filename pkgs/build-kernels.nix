# A folder of bundles, each a derivation of its own, for the kernels that some Python files define.
# Nothing here depends on torch, or on more of neve than its build system and headers.
{
  lib,
  callPackage,
  config,
  cudaPackages,
  linkFarm,
  ninja,
  python3,

  name,
  src,
  # Relative to src.
  kernelFiles ? [ "kernels.py" ],
  cudaCapabilities ? null,
  # Components of cudaPackages that the kernels link, such as libcublas.
  cudaLibraries ? [ ],
}:

let
  inherit (cudaPackages) backendStdenv;

  buildSystem = lib.fileset.toSource {
    root = ../src;
    fileset = lib.fileset.unions [
      ../src/neve/build
      ../src/neve/include
    ];
  };

  python = python3.withPackages (pythonPackages: [
    pythonPackages.apache-tvm-ffi
    pythonPackages.click
    pythonPackages.packaging
    pythonPackages.rich
  ]);

  kernelFlags = toString (map (file: "--kernels ${lib.escapeShellArg file}") kernelFiles);
  linkLibrary = library: "ln -s ${lib.getLib library}/lib/lib*.so.* $out\n";

  bundleFor =
    capability:
    backendStdenv.mkDerivation {
      name = "${name}-${capability}";
      inherit src;

      nativeBuildInputs = [
        ninja
        python
      ];

      env = {
        CUDA_HOME = "${callPackage ./cuda-home.nix { inherit cudaPackages cudaLibraries; }}";
        PYTHONPATH = "${buildSystem}";
        # A run path into the toolkit would bring nvcc and gcc along. The loader opens the bundle's own runtime.
        NIX_DONT_SET_RPATH = "1";
        NIX_NO_SELF_RPATH = "1";
      };

      # See pkgs/neve/default.nix.
      hardeningDisable = [ "bindnow" ];

      dontConfigure = true;
      dontBuild = true;
      # Stripping would change the bytes that the manifest vouches for.
      dontFixup = true;

      installPhase = ''
        runHook preInstall
        MAX_JOBS=$NIX_BUILD_CORES python -m neve.build build ${kernelFlags} \
          --arch ${lib.escapeShellArg capability} --out $out
        python -m neve.build verify ${kernelFlags} $out
        ${toString (map linkLibrary cudaLibraries)}
        runHook postInstall
      '';

      disallowedRequisites = [
        backendStdenv.cc.cc
        cudaPackages.cuda_nvcc
      ];
    };
in
linkFarm name (lib.genAttrs (import ./capabilities.nix { inherit lib config; } cudaCapabilities) bundleFor)
