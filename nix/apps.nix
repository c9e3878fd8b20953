pkgs:

{
  default = {
    type = "app";
    program = toString (
      pkgs.writeShellScript "neve-or-demo" ''
        exec ${pkgs.lib.getExe pkgs.python3Packages.neve} "''${@:-demo}"
      ''
    );
    meta.description = "The neve command; without arguments, its demo";
  };
}
