pythonPackages: [
  pythonPackages.build
  pythonPackages.hypothesis
  pythonPackages.pytest
  pythonPackages.pytest-timeout
  pythonPackages.pytest-xdist
  pythonPackages.setuptools
]
