# Whatever needs no GPU.
pkgs:

let
  inherit (pkgs.python3Packages) neve;
in
{
  tests = neve.tests.cpu;

  lazy-binding = pkgs.callPackage ./lazy-binding-check.nix { inherit neve; };

  # The JIT works with nothing in the environment but a place for its cache.
  demo = pkgs.runCommand "neve-demo" { } ''
    env -i TMPDIR="$TMPDIR" NEVE_CACHE_DIR="$TMPDIR/cache" ${pkgs.lib.getExe neve} demo > $out
    grep "sm_90a is built and loaded" $out
    grep "Check: *passed" $out
  '';
}
