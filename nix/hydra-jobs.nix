# `nix flake check` evaluates these without building them, so the jobs that need a GPU belong here.
{
  lib,
  releaseTools,

  packages,
  checks,
}:

let
  # A job for one class of GPU. Its `override` takes other requiredSystemFeatures.
  onClass =
    job: class:
    let
      neve = packages.neve.override { cudaCapabilities = [ class.capability ]; };
    in
    neve.${job}.override {
      requiredSystemFeatures = [
        "cuda"
        class.feature
      ];
    };

  classes = import ./gpu-classes.nix;
  build = packages // checks;
  gpuCheck = lib.mapAttrs (_: onClass "gpuCheck") classes // {
    memcheck = onClass "memcheck" classes.hopper;
  };
in
{
  inherit build gpuCheck;

  release = releaseTools.aggregate {
    name = "neve-release";
    constituents = lib.attrValues build ++ lib.attrValues gpuCheck;
  };
}
