# Runs some of the tests against the installed package, and publishes their JUnit reports.
{
  lib,
  cudaPackages,
  ninja,
  python,
  writableTmpDirAsHomeHook,

  neve,
  suite,
  # Shell commands by the name of their report, each ending in pytest's arguments.
  runs,
  requiredSystemFeatures ? [ ],
}:

let
  run = report: ''
    ${runs.${report}} --junitxml $out/${report}.xml
    echo "report junit $out/${report}.xml" >> $out/nix-support/hydra-build-products
  '';
in
cudaPackages.backendStdenv.mkDerivation {
  pname = "neve-${suite}";
  inherit (neve) version hardeningDisable;
  inherit requiredSystemFeatures;

  src = lib.fileset.toSource {
    root = ../..;
    fileset = lib.fileset.unions [
      ../../examples
      ../../pyproject.toml
      ../../tests
    ];
  };

  nativeBuildInputs = [
    (python.withPackages (pythonPackages: [ neve ] ++ import ./test-inputs.nix pythonPackages))
    ninja
    writableTmpDirAsHomeHook
  ];

  # With the JIT, the package must find its toolkit by itself.
  env.CUDA_HOME = if neve.withJit then "" else "${neve.cudaHome}";

  dontConfigure = true;
  dontBuild = true;

  installPhase = ''
    runHook preInstall
    mkdir -p $out/nix-support
    export PYTEST_XDIST_AUTO_NUM_WORKERS=$NIX_BUILD_CORES
    ${toString (map run (builtins.attrNames runs))}
    runHook postInstall
  '';
}
