# Runs a command with the host's NVIDIA driver on its library path. Outside NixOS, Nix's loader does not look there.
{ writeShellScriptBin }:

writeShellScriptBin "neve-with-host-driver" ''
  ${builtins.readFile ./host-driver.sh}
  exec "$@"
''
