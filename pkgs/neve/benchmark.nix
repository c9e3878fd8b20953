# Times the prebuilt kernels, and gives Hydra each case as a metric to plot.
{
  lib,
  python,
  runCommand,

  neve,
  suites ? [
    "decode"
    "prefill"
    "rows"
    "gemm-fp8"
    "gemm-w4"
    "moe"
  ],
  requiredSystemFeatures ? [ "cuda" ],
}:

runCommand "neve-benchmark-${neve.version}" { inherit requiredSystemFeatures; } ''
  mkdir -p $out/nix-support
  NEVE_JIT=0 ${lib.getExe neve} bench --no-peers --out $out ${toString suites} > $out/tables.md
  echo "report tables $out/tables.md" > $out/nix-support/hydra-build-products
  ${python.interpreter} ${./hydra_metrics.py} $out/*.json > $out/nix-support/hydra-metrics
''
