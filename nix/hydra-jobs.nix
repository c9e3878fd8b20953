# `nix flake check` evaluates these without building them, so the jobs that need a GPU belong here.
{ packages, checks }:

{
  build = packages // checks;

  gpuCheck = {
    any = packages.neve.gpuCheck;
    portable = packages.neve.gpuCheck.override { tier = "portable"; };
  };
}
