{
  pkgs,
  host,
  fromHost,
}:

let
  meta.license = {
    free = false;
    shortName = "CUDA EULA";
  };

  component =
    name: outputs:
    if pkgs.config.allowUnfreePredicate { inherit meta name; } then
      outputs
      // {
        outputs = builtins.attrNames outputs;
        outPath = "${outputs.out}";
      }
    else
      throw "Package ${name} has an unfree license, refusing to evaluate";

  whole = name: component name { out = fromHost host.cuda.${name}; };
in
{
  cudaMajorMinorVersion = host.cudaVersion;
  cudaAtLeast = pkgs.lib.versionAtLeast host.cudaVersion;
  backendStdenv = pkgs.stdenv;

  cccl = whole "cccl";
  cuda_crt = whole "cuda_crt";
  cuda_cuobjdump = whole "cuda_cuobjdump";
  cuda_nvdisasm = whole "cuda_nvdisasm";
  cuda_cudart = component "cuda_cudart" {
    out = fromHost host.cuda.cuda_cudart;
    static = fromHost host.cuda.cuda_cudart_static;
  };
  cuda_sanitizer_api = component "cuda_sanitizer_api" {
    out = pkgs.writeShellScriptBin "compute-sanitizer" "echo the stand-in has no sanitizer; exit 1";
  };
  # A wrapper, as in nixpkgs: the real nvcc looks beside itself, never into a join.
  cuda_nvcc = component "cuda_nvcc" {
    out = pkgs.writeShellScriptBin "nvcc" ''
      PATH=${pkgs.stdenv.cc}/bin:$PATH exec ${fromHost host.cuda.cuda_nvcc}/bin/nvcc "$@"
    '';
  };
}
