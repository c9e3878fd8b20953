# Any name that is not modelled here is an evaluation error. The programs are the host's, seen through the
# sandbox; CUDA and the Python packages are store paths that tests/nix/stand_in.py lists in host.json.
{
  system,
  config ? { },
  overlays ? [ ],
  release ? "26.11",
}:

let
  lib = import ./lib.nix // {
    trivial = { inherit release; };
  };
  host = lib.importJSON ./host.json;
  fromHost = path: builtins.appendContext path { ${path}.path = true; };

  fullConfig = {
    cudaSupport = false;
    cudaCapabilities = [ ];
    allowUnfreePredicate = _: false;
  }
  // config;

  base =
    pkgs:
    import ./builders.nix { inherit lib system host; }
    // {
      inherit lib pkgs;
      config = fullConfig;
      callPackage = lib.callPackageWith pkgs;

      _cuda.lib.allowUnfreeCudaPredicate = package: package.meta.license.shortName == "CUDA EULA";
      cudaPackages = import ./cuda.nix { inherit pkgs host fromHost; };

      ninja = pkgs.hostProgram "ninja" (fromHost host.programs.ninja);
      ruff = pkgs.hostProgram "ruff" (fromHost host.programs.ruff);
      git = pkgs.hostProgram "git" "/usr/bin/git";
      coreutils = pkgs.hostProgram "env" "/usr/bin/env";
      # The host's loader finds what this would patch in.
      autoPatchelfHook = pkgs.runCommand "auto-patchelf-hook" { } "mkdir $out";
      # These are named, and never run.
      nixfmt-tree = pkgs.writeShellScriptBin "treefmt" "";
      clang-tools = pkgs.writeShellScriptBin "clang-format" "";
      deadnix = pkgs.writeShellScriptBin "deadnix" "";
      statix = pkgs.writeShellScriptBin "statix" "";

      pythonPackagesExtensions = [ ];
      python3 = import ./python.nix { inherit pkgs host fromHost; };
      python3Packages = pkgs.python3.pkgs;
      # A second set, which an overlay must reach too.
      python312Packages = (import ./python.nix { inherit pkgs host fromHost; }).pkgs;
    };
in
lib.extend base overlays
