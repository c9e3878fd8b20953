{ gpu, wheels, ... }:

let
  inherit (gpu.python3Packages) neve toPythonApplication;
  neve-bin = wheels.python3Packages.neve.override { torch = wheels.python3Packages.torch-bin; };
in
{
  inherit neve neve-bin;
  inherit (neve) kernels;
  compat = gpu.python3Packages.neve-compat;
  default = toPythonApplication neve;
  cuda-home = neve.cudaHome;
  python = gpu.python3.withPackages (_: [ neve ]);
  python-bin = wheels.python3.withPackages (_: [ neve-bin ]);
  with-host-driver = gpu.neve-with-host-driver;
}
