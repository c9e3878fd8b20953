# An engine that takes its kernel libraries as nixpkgs' does, and whose wheel requires them by name.
{
  buildPythonPackage,
  runCommand,
  setuptools,

  flashinfer,
  sglang-kernel,
}:

buildPythonPackage {
  pname = "sglang";
  version = "1";
  pyproject = true;
  src = runCommand "source" { } ''
    mkdir $out
    echo 'import flashinfer, sgl_kernel' > $out/sglang.py
    echo 'project = { name = "sglang", version = "1", dependencies = ["sglang-kernel"] }' > $out/pyproject.toml
  '';
  build-system = [ setuptools ];
  dependencies = [
    flashinfer
    sglang-kernel
  ];
  pythonImportsCheck = [ "sglang" ];
}
