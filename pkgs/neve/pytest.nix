# Runs some of the tests against the installed package.
{
  lib,
  python,
  stdenv,
  writableTmpDirAsHomeHook,

  neve,
  suite,
  markers,
  # What must be there: without it the run fails, where it would otherwise skip.
  require,
  requiredSystemFeatures ? [ ],
  tier ? "",
}:

stdenv.mkDerivation {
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
    writableTmpDirAsHomeHook
  ];

  # Python's ninja package brings a setup hook that would take the phases over.
  dontUseNinjaBuild = true;
  dontUseNinjaInstall = true;

  env.NEVE_TIER = tier;

  buildPhase = ''
    runHook preBuild
    python -m pytest -m ${lib.escapeShellArg markers} --require=${require} \
      --numprocesses "$NIX_BUILD_CORES" --maxprocesses 4 --junitxml junit.xml
    runHook postBuild
  '';

  installPhase = ''
    runHook preInstall
    install -D -m 644 junit.xml $out/junit.xml
    runHook postInstall
  '';
}
