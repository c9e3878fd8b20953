{ nixpkgs }:

{
  # Allows NVIDIA's licences, and no other unfree one.
  allowUnfreePredicate = nixpkgs.legacyPackages.x86_64-linux._cuda.lib.allowUnfreeCudaPredicate;

  # buildKernels pkgs { name, src, kernelFiles, cudaCapabilities, cudaPackages, cudaLibraries }
  buildKernels = pkgs: pkgs.callPackage ../pkgs/build-kernels.nix;
}
