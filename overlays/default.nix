# `revision` is recorded in the kernels' manifests.
{
  revision ? "",
}:

final: prev: {
  neve-cuda-home = final.callPackage ../pkgs/cuda-home.nix { };
  neve-kernels = final.callPackage ../pkgs/kernels.nix { inherit revision; };
  neve-with-host-driver = final.callPackage ../pkgs/with-host-driver.nix { };

  pythonPackagesExtensions = prev.pythonPackagesExtensions ++ [
    (pythonPackages: earlier: {
      neve = pythonPackages.callPackage ../pkgs/neve { };
      neve-compat = pythonPackages.callPackage ../pkgs/neve/compat.nix { };
      jax-tvm-ffi = earlier.jax-tvm-ffi or (pythonPackages.callPackage ../pkgs/jax-tvm-ffi.nix { });
    })
  ];
}
