{
  description = "GPU kernels for LLM and diffusion inference";

  inputs.nixpkgs.url = "github:NixOS/nixpkgs/nixos-unstable";

  outputs =
    { self, nixpkgs }:
    let
      system = "x86_64-linux";
      packageSets = import ./nix/package-sets.nix {
        inherit nixpkgs system;
        inherit (self.lib) allowUnfreePredicate;
      };
      inherit (packageSets) cpu gpu;
    in
    {
      overlays.default = import ./overlays;
      packages.${system} = import ./nix/packages.nix gpu;
      apps.${system} = import ./nix/apps.nix gpu;
      checks.${system} = import ./nix/checks.nix cpu;
      devShells.${system} = {
        default = gpu.callPackage ./nix/shell.nix { };
        cpu = cpu.callPackage ./nix/shell.nix { };
      };
      hydraJobs = import ./nix/hydra-jobs.nix {
        inherit (gpu) lib releaseTools;
        packages = self.packages.${system};
        checks = self.checks.${system};
      };
      lib = import ./nix/lib.nix { inherit nixpkgs system; };
      nixosModules.gpu-builder = ./nix/gpu-builder.nix;
      templates.default = {
        path = ./examples/custom_kernel;
        description = "A project with a CUDA kernel of its own";
      };
    };
}
