{
  description = "An offline stand-in for the little of nixpkgs that neve's expressions use";

  outputs = _: {
    lib = import ./lib.nix;
    legacyPackages.x86_64-linux = import ./. { system = "x86_64-linux"; };
  };
}
