pkgs:

let
  inherit (pkgs.python3Packages) neve toPythonApplication;
in
{
  inherit neve;
  inherit (neve) kernels;
  default = toPythonApplication neve;
  cuda-home = neve.cudaHome;
  python = pkgs.python3.withPackages (_: [ neve ]);
}
