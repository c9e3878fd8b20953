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
  # Other commands, each of which prints a report in JSON.
  commands ? { },
  requiredSystemFeatures ? [ ],
  # For Hydra, which then shows the job as failed, and still has its reports.
  succeedOnFailure ? false,
}:

let
  run = report: ''
    ${runs.${report}} --junitxml $out/${report}.xml || status=$?
    echo "report junit $out/${report}.xml" >> $out/nix-support/hydra-build-products
  '';
  runCommand = report: ''
    ${commands.${report}} > $out/${report}.json || status=$?
    echo "file json $out/${report}.json" >> $out/nix-support/hydra-build-products
  '';
in
cudaPackages.backendStdenv.mkDerivation {
  pname = "neve-${suite}";
  inherit (neve) version hardeningDisable;
  inherit requiredSystemFeatures succeedOnFailure;

  src = lib.fileset.toSource {
    root = ../..;
    fileset = lib.fileset.unions [
      ../../examples
      ../../pyproject.toml
      ../../tests
    ];
  };

  nativeBuildInputs = [
    # The package may have been made an application, which withPackages would leave out.
    (python.withPackages (
      pythonPackages: [ (pythonPackages.toPythonModule neve) ] ++ import ./test-inputs.nix pythonPackages
    ))
    cudaPackages.cuda_cuobjdump
    cudaPackages.cuda_nvdisasm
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
    status=0
    ${toString (map runCommand (builtins.attrNames commands))}
    ${toString (map run (builtins.attrNames runs))}
    [ $status = 0 ] || exit $status
    runHook postInstall
  '';
}
