# The kernels that some Python files define, as a bundle for each capability and part, each a derivation of its own.
# Nothing here depends on torch, or on more of neve than its build system and headers.
{
  lib,
  callPackage,
  config,
  cudaPackages,
  ninja,
  python3,
  runCommand,

  name,
  src ? null,
  # Relative to src.
  kernelFiles ? [ "kernels.py" ],
  # In place of src: sources by name, each with its own kernelFiles. An edit then rebuilds only its part.
  parts ? { "" = src; },
  # Recorded in the manifests.
  revision ? "",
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

  # A module for an older GPU of the same family serves too, and neve builds its own anew only where they differ.
  olderInFamily =
    capability:
    lib.filter (
      other: lib.versions.major other == lib.versions.major capability && lib.versionOlder other capability
    ) capabilities;

  bundleFor =
    capability: part:
    backendStdenv.mkDerivation {
      name = "${name}${lib.optionalString (part != "") "-${part}"}-${capability}";
      src = parts.${part};
      requiredSystemFeatures = [ "big-parallel" ];

      nativeBuildInputs = [
        ninja
        python
      ];

      env = {
        CUDA_HOME = "${callPackage ./cuda-home.nix { inherit cudaPackages cudaLibraries; }}";
        PYTHONPATH = "${buildSystem}";
      };

      dontConfigure = true;
      dontBuild = true;
      # Stripping would change the bytes that the manifest vouches for.
      dontFixup = true;

      installPhase = ''
        runHook preInstall
        export CXX=${callPackage ./cxx.nix { inherit cudaPackages; }}
        mkdir $out
        MAX_JOBS=$NIX_BUILD_CORES python -m neve.build build ${kernelFlags} \
          --arch ${lib.escapeShellArg capability} --beside ${lib.escapeShellArg (toString (olderInFamily capability))} --out $out
        [ ! -e $out/manifest.json ] || python -m neve.build verify ${kernelFlags} $out
        ${toString (map linkLibrary cudaLibraries)}
        runHook postInstall
      '';

      disallowedRequisites = [
        backendStdenv.cc.cc
        cudaPackages.cuda_nvcc
      ];
    };

  # The revision is written only here, so that a commit which leaves a part alone compiles nothing.
  install =
    capability: part:
    let
      bundle = bundleFor capability part;
      folder = "$out/${capability}/${part}";
    in
    ''
      if [ -e ${bundle}/manifest.json ]; then
        mkdir -p ${folder}
        ln -s ${bundle}/*.so* ${folder}
        substitute ${bundle}/manifest.json ${folder}/manifest.json \
          --replace-fail '"revision": ""' ${lib.escapeShellArg "\"revision\": ${builtins.toJSON revision}"}
      fi
    '';

  capabilities = import ./capabilities.nix { inherit lib config; } cudaCapabilities;
in
runCommand name { } (
  toString (lib.concatMap (capability: map (install capability) (lib.attrNames parts)) capabilities)
)
