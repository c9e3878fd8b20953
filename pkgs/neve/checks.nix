# The package's test runs, and its benchmark. `--require` makes one fail where it would otherwise skip.
{
  lib,
  callPackage,
  cudaPackages,
  ninja,

  neve,
}:

let
  pytest = "python -m pytest";
  parallel = "--numprocesses auto --maxprocesses 8";
  check = attrs: callPackage ./pytest.nix ({ inherit cudaPackages neve ninja; } // attrs);
  gpuCheck = attrs: check (attrs // { requiredSystemFeatures = [ "cuda" ]; });
in
{
  tests.cpu = check {
    suite = "cpu-tests";
    runs.cpu = "${pytest} ${parallel} --require=nvcc -m 'not (gpu or model or nix or index or checkout)'";
  };

  gpuCheck = gpuCheck {
    suite = "gpu-check";
    commands.check = "NEVE_JIT=0 neve check --json";
    runs = {
      bundle = "NEVE_JIT=0 ${pytest} ${parallel} --require=gpu -m 'gpu and curated'";
      jit = "${pytest} --require=gpu --require=nvcc -m 'gpu and nvcc'";
    };
  };

  benchmark = callPackage ./benchmark.nix { inherit neve; };

  memcheck = gpuCheck {
    suite = "memcheck";
    runs.memcheck = toString [
      "NEVE_JIT=0 PYTORCH_NO_CUDA_MEMORY_CACHING=1"
      (lib.getExe' cudaPackages.cuda_sanitizer_api "compute-sanitizer")
      "--error-exitcode 1 --padding 4096 --launch-timeout 300"
      "--target-processes application-only --kernel-name kns=neve"
      "${pytest} tests/ops tests/fuzz --require=gpu --inputs-on-cpu -m 'gpu and not no_memcheck'"
    ];
  };
}
