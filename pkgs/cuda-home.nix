# nixpkgs splits the CUDA toolkit into components and outputs. This is the usual single tree.
{
  lib,
  cudaPackages,
  symlinkJoin,

  # More components, such as libcublas.
  cudaLibraries ? [ ],
}:

let
  components = [
    cudaPackages.cccl
    cudaPackages.cuda_cudart
    cudaPackages.cuda_nvcc
  ]
  # Before 13.0 its headers are part of nvcc, and the package refuses to evaluate.
  ++ lib.optional (cudaPackages.cudaAtLeast "13.0") cudaPackages.cuda_crt
  ++ cudaLibraries;

  outputsOf = component: map (output: component.${output}) (lib.remove "static" component.outputs);
in
symlinkJoin {
  name = "neve-cuda-home-${cudaPackages.cudaMajorMinorVersion}";
  paths = lib.concatMap outputsOf components;
  postBuild = "ln -s lib $out/lib64";
}
