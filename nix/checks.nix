# Whatever needs no GPU.
pkgs:

let
  inherit (pkgs.python3Packages) neve;
in
{
  tests = neve.tests.cpu;

  lazy-binding = pkgs.callPackage ./lazy-binding-check.nix { inherit neve; };

  compat = pkgs.callPackage ./dependant-check.nix { };

  one-toolchain = pkgs.callPackage ./toolchain-check.nix { inherit neve; };

  # With nothing in the environment but a place for the cache, the JIT builds a kernel that is in no bundle.
  jit = pkgs.runCommand "neve-jit" { } ''
    env -i TMPDIR="$TMPDIR" NEVE_CACHE_DIR="$TMPDIR/cache" \
      ${pkgs.python3.withPackages (_: [ neve ])}/bin/python ${../examples/custom_kernel}/run.py > $out
    grep "softsign is loaded" $out
  '';

  # Without the JIT, the demo's kernel comes from the bundle.
  demo =
    let
      prebuilt = neve.override {
        withJit = false;
        cudaCapabilities = [ "9.0" ];
        kernelFamilies = [ "attention" ];
      };
    in
    pkgs.runCommand "neve-demo" { } ''
      env -i ${pkgs.lib.getExe prebuilt} demo > $out
      grep "Check: *passed" $out
    '';
}
