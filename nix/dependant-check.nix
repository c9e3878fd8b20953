# An application that depends on neve-compat, as an engine does under overlays.engines, builds and finds it.
{
  lib,
  python3Packages,
  runCommand,
}:

let
  application = python3Packages.buildPythonApplication {
    pname = "dependant";
    version = "1";
    pyproject = true;
    src = ./dependant;
    build-system = [ python3Packages.setuptools ];
    dependencies = [ python3Packages.neve-compat ];
    meta.mainProgram = "dependant";
  };
in
runCommand "neve-compat-check" { } ''
  env -i ${lib.getExe application} > $out
  grep "neve.compat.flash_attn .*+neve" $out
''
