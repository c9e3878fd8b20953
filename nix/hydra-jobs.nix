# `nix flake check` evaluates these without building them, so the jobs that need a GPU belong here.
{
  pkgs,
  packages,
  checks,
}:

let
  inherit (pkgs) lib;
  classes = import ./gpu-classes.nix;
  build = packages.x86_64-linux;

  withReports = job: job.override { succeedOnFailure = true; };
  checksFor = system: checks.${system} // { tests = withReports checks.${system}.tests; };

  # A job for one class of GPU. Its `override` takes other requiredSystemFeatures.
  onClass =
    job: class:
    (build.neve.override { cudaCapabilities = class.capabilities; }).${job}.override {
      requiredSystemFeatures = [
        "cuda"
        class.feature
      ];
    };

  gpuCheck = lib.mapAttrs (_: withReports) (
    lib.mapAttrs (_: onClass "gpuCheck") classes // { memcheck = onClass "memcheck" classes.hopper; }
  );

  gpuJobsOf = class: [ gpuCheck.${class} ] ++ lib.optional (class == "hopper") gpuCheck.memcheck;

  withoutGpu = {
    closure-size = pkgs.callPackage ./closure-size.nix { packages = build; };
    # Every module of every capability is built again.
    reproducible = checks.x86_64-linux.one-toolchain.override { inherit (build) kernels; };
  };

  releaseWith =
    name: gpuJobs:
    pkgs.releaseTools.aggregate {
      inherit name;
      constituents =
        lib.concatMap lib.attrValues [
          build
          (checksFor "x86_64-linux")
          withoutGpu
        ]
        ++ gpuJobs;
    };
in
withoutGpu
// {
  inherit build gpuCheck;
  checks = checksFor "x86_64-linux";
  benchmark = lib.mapAttrs (_: onClass "benchmark") classes;

  aarch64-linux = {
    build = packages.aarch64-linux;
    checks = checksFor "aarch64-linux";
  };

  # The classes that neve is tuned for. Few farms have all five.
  release = releaseWith "neve-release" (gpuJobsOf "ampere" ++ gpuJobsOf "hopper");
}
// lib.mapAttrs' (class: _: {
  name = "release-${class}";
  value = releaseWith "neve-release-${class}" (gpuJobsOf class);
}) classes
