pythonPackages: [
  pythonPackages.build
  pythonPackages.diffusers
  pythonPackages.expecttest
  pythonPackages.hypothesis
  pythonPackages.jax
  pythonPackages.jax-tvm-ffi
  pythonPackages.ml-dtypes
  pythonPackages.pytest
  pythonPackages.pytest-timeout
  pythonPackages.pytest-xdist
  pythonPackages.safetensors
  pythonPackages.setuptools
  pythonPackages.transformers
]
