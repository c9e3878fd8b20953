# The host compiler of every kernel, whether a derivation, a shell or the JIT builds it.
#
# nixpkgs' wrapper takes hardening flags and include paths from the environment inside a derivation, and adds run paths
# outside one. No cache key could see either, so it runs with an empty environment, and gives the same bytes everywhere.
{
  coreutils,
  cudaPackages,
  writeShellScript,
}:

let
  # The one compiler that this nvcc is known to accept.
  inherit (cudaPackages.backendStdenv) cc;
in
# A run path into the toolkit would bring nvcc and gcc into a bundle's closure. The loader opens the runtime itself.
writeShellScript "neve-c++" ''
  exec ${coreutils}/bin/env -i TMPDIR="''${TMPDIR:-/tmp}" NIX_DONT_SET_RPATH_${cc.suffixSalt}=1 ${cc}/bin/c++ "$@"
''
