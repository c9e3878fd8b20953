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

  # As in nixpkgs, the wrapper heeds its unsalted variables only inside a derivation. There it hardens, and drops
  # impure run paths. It adds a run path for each library of the store, and outside a derivation for any library.
  cc = wrapper // {
    cc = gcc;
    suffixSalt = "salt";
  };
  gcc = script "gcc" "/bin/g++" ''exec g++ "$@"'';
  wrapper = script "gcc-wrapper" "/bin/c++" ''
    export PATH=/usr/bin:/bin
    if [[ $NIX_CC_WRAPPER_TARGET_HOST_salt ]]; then
      : "''${NIX_DONT_SET_RPATH_salt:=$NIX_DONT_SET_RPATH}"
      [[ " $NIX_HARDENING_ENABLE " == *" bindnow "* ]] && set -- -Wl,-z,now "$@"
      [[ " $NIX_HARDENING_ENABLE " == *" stackprotector "* ]] && set -- -fstack-protector-strong "$@"
    fi
    arguments=()
    for argument; do
      case $NIX_ENFORCE_PURITY$argument in
        1-Wl,-rpath,/nix/store/* | 1-Wl,-rpath,/build/* | 1-Wl,-rpath,/tmp/*) ;;
        1-Wl,-rpath,/*) continue ;;
      esac
      arguments+=("$argument")
      if [[ $argument == $NIX_STORE/*.so* && ! $NIX_DONT_SET_RPATH_salt ]]; then
        arguments+=(-Wl,-rpath,"$(dirname "$argument")")
      fi
    done
    exec ${gcc}/bin/g++ "''${arguments[@]}"
  '';

  # A buildCommand is all that runs, so it leaves no list of propagated inputs.
  setup = builtins.toFile "setup" ''
    set -eo pipefail
    runHook() { eval "''${!1}"; }
    substitute() {
      local text=$(< "$1")
      [[ $3 == --replace-fail && $text == *"$4"* ]]
      printf '%s\n' "''${text//"$4"/"$5"}" > "$2"
    }
    finish() {
      local status=$?
      if [[ $status != 0 && $succeedOnFailure ]]; then
        mkdir -p $out/nix-support
        printf %s $status > $out/nix-support/failed
        exit 0
      fi
    }
    trap finish EXIT
    runHook setupHooks
    if [[ $buildCommand ]]; then runHook buildCommand; exit; fi
    if [[ -d $src ]]; then cp -r $src source; chmod -R u+w source; cd source; fi
    : "''${buildPhase:=$defaultBuildPhase}" "''${installPhase:=$defaultInstallPhase}"
    for hook in postPatch buildPhase installPhase; do runHook $hook; done
    if [[ $propagatedBuildInputs ]]; then
      mkdir -p $out/nix-support
      echo $propagatedBuildInputs > $out/nix-support/propagated-build-inputs
    fi
    for hook in postFixup installCheckPhase; do runHook $hook; done
  '';

  mkDerivation =
    definition:
    let
      attrsOf = if builtins.isFunction definition then definition else _: definition;
      attrs = attrsOf (attrs // { inherit finalPackage; });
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
          NIX_CC_WRAPPER_TARGET_HOST_salt = 1;
          NIX_ENFORCE_PURITY = 1;
          NIX_HARDENING_ENABLE = builtins.foldl' (flags: flag: lib.remove flag flags) [ "bindnow" "stackprotector" ] (
            attrs.hardeningDisable or [ ]
          );
          setupHooks = map (input: input.setupHook or "") (
            lib.withPropagated (inputs ++ attrs.propagatedBuildInputs or [ ])
          );
        }
      );
      finalPackage =
        attrs
        // attrs.passthru or { }
        // {
          inherit (plain) type name system;
          inherit (plain) drvPath outPath;
          inherit (plain) outputs outputName out;
          overrideAttrs = changesTo: mkDerivation (final: attrsOf final // changesTo (attrsOf final));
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
  stdenv = {
    inherit cc mkDerivation;
    hostPlatform.parsed.cpu.name = builtins.head (builtins.split "-" system);
  };

  writeText = builtins.toFile;
  writeShellScript = name: script name "";
  writeShellScriptBin = name: text: script name "/bin/${name}" text // { meta.mainProgram = name; };
  hostProgram =
    name: path: runCommand name { meta.mainProgram = name; } "mkdir -p $out/bin; ln -s ${path} $out/bin/${name}";

  writableTmpDirAsHomeHook = runCommand "home-hook" { passthru.setupHook = "export HOME=$(mktemp -d);"; } "mkdir $out";

  # It has no network, so it serves only what is in the store already.
  fetchurl =
    { url, sha256 }:
    derivation {
      inherit system;
      name = baseNameOf url;
      builder = "/bin/false";
      outputHash = sha256;
      outputHashAlgo = "sha256";
    };

  closureInfo =
    { rootPaths }:
    runCommand "closure-info" { exportReferencesGraph = [ "graph" ] ++ rootPaths; } ''
      mkdir $out
      du --bytes --total --summarize $(grep '^/nix/store/' graph | sort -u) | tail -1 | cut -f1 > $out/total-nar-size
    '';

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
