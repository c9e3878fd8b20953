{ gpu, ... }@sets:

let
  inherit (gpu.lib) getExe;
  packages = import ./packages.nix sets;

  # Nothing is prebuilt, so a command waits only for the kernels that it runs: the demo for one, a few seconds.
  appOf = neve: description: {
    type = "app";
    program = toString (
      gpu.writeShellScript "neve-or-demo" ''
        exec ${getExe packages.with-host-driver} ${getExe (neve.override { kernelFamilies = [ ]; })} "''${@:-demo}"
      ''
    );
    meta = { inherit description; };
  };
in
{
  default = appOf packages.neve "The neve command; without arguments, its demo";
  bin = appOf packages.neve-bin "The same, on PyTorch's own wheel";
}
