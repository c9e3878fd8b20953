final: prev: {
  neve-cuda-home = final.callPackage ../pkgs/cuda-home.nix { };
  neve-kernels = final.callPackage ../pkgs/kernels.nix { };

  pythonPackagesExtensions = prev.pythonPackagesExtensions ++ [
    (pythonPackages: _: {
      neve = pythonPackages.callPackage ../pkgs/neve { };
      neve-compat = pythonPackages.callPackage ../pkgs/neve/compat.nix { };
    })
  ];
}
