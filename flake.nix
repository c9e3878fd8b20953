{
  description = "GPU kernels for LLM and diffusion inference";

  # The nixpkgs CUDA team's cache. cache.nixos.org has no CUDA torch, which takes hours to build.
  nixConfig = {
    extra-substituters = [ "https://cache.nixos-cuda.org" ];
    extra-trusted-public-keys = [ "cache.nixos-cuda.org:74DUi4Ye579gUqzH4ziL9IyiJBlDpMRn9MBN8oNan9M=" ];
  };

  inputs.nixpkgs.url = "github:NixOS/nixpkgs/nixos-unstable";

  outputs =
    { self, nixpkgs }:
    let
      packageSets = nixpkgs.lib.genAttrs [ "aarch64-linux" "x86_64-linux" ] (
        system:
        import ./nix/package-sets.nix {
          inherit nixpkgs system;
          inherit (self.lib) allowUnfreePredicate;
          overlay = self.overlays.default;
        }
      );
      forEachSystem = outputsOf: builtins.mapAttrs (_: outputsOf) packageSets;
    in
    {
      overlays = {
        default = import ./overlays { revision = self.rev or self.dirtyRev or ""; };
        engines = import ./overlays/engines.nix;
      };
      packages = forEachSystem (import ./nix/packages.nix);
      apps = forEachSystem (import ./nix/apps.nix);
      checks = forEachSystem (sets: import ./nix/checks.nix sets.cpu);
      devShells = forEachSystem (sets: {
        default = sets.gpu.callPackage ./nix/shell.nix { };
        cpu = sets.cpu.callPackage ./nix/shell.nix { };
      });
      formatter = forEachSystem (sets: sets.cpu.nixfmt-tree);
      hydraJobs = import ./nix/hydra-jobs.nix {
        inherit (self) checks packages;
        pkgs = packageSets.x86_64-linux.gpu;
      };
      lib = import ./nix/lib.nix { inherit nixpkgs; };
      nixosModules.gpu-builder = ./nix/gpu-builder.nix;
      templates.default = {
        path = ./examples/custom_kernel;
        description = "A project with a CUDA kernel of its own";
        welcomeText = ''
          Tie the project to this copy of neve, and `nix build` then builds its kernel:

              nix flake lock --override-input neve path:${builtins.unsafeDiscardStringContext self.outPath}
        '';
      };
    };
}
