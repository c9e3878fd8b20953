{
  description = "A CUDA kernel of your own, built by neve";

  # Put neve's address here, or give it once with `nix flake lock --override-input neve <address>`.
  inputs.neve.url = "flake:neve";
  inputs.nixpkgs.follows = "neve/nixpkgs";

  outputs =
    { neve, nixpkgs, ... }:
    let
      system = "x86_64-linux";
      pkgs = import nixpkgs {
        inherit system;
        config = { inherit (neve.lib) allowUnfreePredicate; };
      };
    in
    {
      packages.${system}.default = neve.lib.buildKernels pkgs {
        name = "softsign-kernels";
        src = ./.;
      };
      devShells.${system}.default = pkgs.mkShell { packages = [ neve.packages.${system}.python ]; };
    };
}
