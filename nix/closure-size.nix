# Gives Hydra the sizes of closures to plot, and fails if the kernels' has grown past its limit.
{
  lib,
  closureInfo,
  runCommand,

  packages,
  # A bundle is about 50 MB for each capability. nvcc or gcc in the closure would add several times as much.
  mostKernelBytes ? 400 * 1000 * 1000,
}:

let
  sizeOf = package: "$(< ${closureInfo { rootPaths = [ package ]; }}/total-nar-size)";
  metric = name: ''
    echo "${name} ${sizeOf packages.${name}} bytes" >> $out/nix-support/hydra-metrics
  '';
in
runCommand "neve-closure-size" { } ''
  mkdir -p $out/nix-support
  ${lib.concatMapStrings metric [
    "kernels"
    "neve"
  ]}
  if (( ${sizeOf packages.kernels} > ${toString mostKernelBytes} )); then
    echo "the kernels' closure has ${sizeOf packages.kernels} bytes, and may have ${toString mostKernelBytes}" >&2
    exit 1
  fi
''
