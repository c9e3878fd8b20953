# stdenv, and the trivial builders on top of it.
{
  lib,
  system,
  host,
}:

let
  shell = "/bin/bash";

  script =
    name: place: text:
    derivation {
      inherit name system;
      builder = shell;
      PATH = "/usr/bin:/bin";
      text = "#!${shell}\n${text}";
      args = [
        "-ec"
        # The shell must outlive chmod, which closes its output: Nix takes that for the end, and kills what is left.
        ''mkdir -p "$(dirname $out${place})"; printf %s "$text" > $out${place}; chmod +x $out${place}; exit''
      ];
    };

  # As in nixpkgs, the wrapper puts the environment's hardening flags first, and adds a run path for each library.
  cc = wrapper // {
    cc = gcc;
  };
  gcc = script "gcc" "/bin/g++" ''exec g++ "$@"'';
  wrapper = script "gcc-wrapper" "/bin/c++" ''
    export PATH=/usr/bin:/bin
    [[ " $NIX_HARDENING_ENABLE " == *" bindnow "* ]] && set -- -Wl,-z,now "$@"
    for argument; do
      [[ $argument == /nix/store/*.so* && ! $NIX_DONT_SET_RPATH ]] && set -- "$@" -Wl,-rpath,"$(dirname $argument)"
    done
    exec ${gcc}/bin/g++ "$@"
  '';

  setup = builtins.toFile "setup" ''
    set -eo pipefail
    runHook() { eval "''${!1}"; }
    if [[ $src ]]; then cp -r $src source; chmod -R u+w source; cd source; fi
    for hook in setupHooks postPatch buildCommand buildPhase installPhase postInstall; do runHook $hook; done
  '';

  mkDerivation =
    definition:
    let
      finalAttrs = attrs // {
        inherit finalPackage;
      };
      attrs = if builtins.isFunction definition then definition finalAttrs else definition;
      inputs = attrs.nativeBuildInputs or [ ];
      plain = derivation (
        removeAttrs attrs [
          "env"
          "meta"
          "passthru"
        ]
        // host.environment
        // attrs.env or { }
        // {
          inherit system;
          name = attrs.name or "${attrs.pname}-${attrs.version}";
          builder = shell;
          args = [ setup ];
          outputs = [ "out" ];
          PATH = builtins.concatStringsSep ":" (
            map (input: "${input}/bin") (inputs ++ [ cc ]) ++ [ "/usr/bin:/bin" ]
          );
          CXX = "c++";
          NIX_HARDENING_ENABLE = builtins.foldl' (flags: flag: lib.remove flag flags) [ "bindnow" "relro" ] (
            attrs.hardeningDisable or [ ]
          );
          setupHooks = map (input: input.setupHook or "") inputs;
        }
      );
      finalPackage =
        attrs
        // attrs.passthru or { }
        // {
          inherit (plain) type name system;
          inherit (plain) drvPath outPath;
          inherit (plain) outputs outputName out;
        };
    in
    finalPackage;

  runCommand =
    name: attrs: buildCommand:
    mkDerivation (attrs // { inherit name buildCommand; });
in
{
  inherit runCommand;
  runCommandCC = runCommand;
  stdenv = { inherit cc mkDerivation; };

  writeText = builtins.toFile;
  writeShellScript = name: script name "";
  writeShellScriptBin = name: script name "/bin/${name}";
  hostProgram =
    name: path: runCommand name { meta.mainProgram = name; } "mkdir -p $out/bin; ln -s ${path} $out/bin/${name}";

  writableTmpDirAsHomeHook = runCommand "home-hook" { passthru.setupHook = "export HOME=$(mktemp -d);"; } "mkdir $out";

  linkFarm =
    name: entries:
    runCommand name { } (
      toString ([ "mkdir $out;" ] ++ map (entry: "ln -s ${entries.${entry}} $out/${entry};") (lib.attrNames entries))
    );

  releaseTools.aggregate = { name, constituents }: runCommand name { inherit constituents; } "touch $out";

  symlinkJoin =
    {
      name,
      paths,
      postBuild ? "",
    }:
    runCommand name { inherit paths; } ''
      mkdir $out
      for path in $paths; do cp -rsn --no-preserve=mode $path/. $out; done
      ${postBuild}
    '';

  mkShell = lib.makeOverridable (
    { stdenv }:
    { packages, ... }@attrs:
    stdenv.mkDerivation (
      attrs
      // {
        name = "nix-shell";
        nativeBuildInputs = packages;
      }
    )
  ) { stdenv = { inherit mkDerivation; }; };
}
