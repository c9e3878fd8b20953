pkgs:

let
  inherit (pkgs.python3Packages) neve toPythonApplication;
in
{
  inherit neve;
  inherit (neve) kernels;
  compat = pkgs.python3Packages.neve-compat;
  default = toPythonApplication neve;
  cuda-home = neve.cudaHome;
  python = pkgs.python3.withPackages (_: [ neve ]);
}
