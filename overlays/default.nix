final: prev: {
  neve-cuda-home = final.callPackage ../pkgs/cuda-home.nix { };

  pythonPackagesExtensions = prev.pythonPackagesExtensions ++ [
    (pythonPackages: _: { neve = pythonPackages.callPackage ../pkgs/neve { }; })
  ];
}
