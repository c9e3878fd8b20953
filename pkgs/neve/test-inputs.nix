pythonPackages: [
  pythonPackages.build
  pythonPackages.hypothesis
  pythonPackages.numpy
  pythonPackages.pytest
  pythonPackages.pytest-timeout
  pythonPackages.pytest-xdist
  pythonPackages.setuptools
]
