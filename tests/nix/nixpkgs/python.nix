# The host's interpreter, with a store path for each package. A package sees only what it declares.
{
  pkgs,
  host,
  fromHost,
}:

let
  inherit (pkgs) lib;

  barePython = pkgs.hostProgram "python" host.python;

  # An application is no module, and is left out.
  withPackages =
    choose:
    let
      modules = lib.withPropagated (builtins.filter (package: package.pythonModule) (choose packages));
      path = builtins.concatStringsSep ":" (map (package: "${package}/site-packages") modules);
    in
    pkgs.writeShellScriptBin "python" ''
      PYTHONPATH=''${PYTHONPATH:+$PYTHONPATH:}${path} exec ${host.python} "$@"
    '';

  asModule =
    pythonModule: package:
    package.overrideAttrs (old: {
      passthru = old.passthru or { } // {
        inherit pythonModule;
      };
    });

  fromHostPackage =
    name: package:
    pkgs.stdenv.mkDerivation {
      inherit name;
      propagatedBuildInputs = map (dependency: packages.${dependency}) package.requires;
      installPhase = "mkdir $out; ln -s ${fromHost package.path} $out/site-packages";
      # What a rebuild of nixpkgs' torch depends on.
      cudaSupport = name == "torch" && pkgs.config.cudaSupport;
      cudaCapabilities = if name == "torch" then pkgs.config.cudaCapabilities else [ ];
      passthru = {
        pythonModule = true;
        setupHook = lib.optionalString (name == "ninja") "[[ $dontUseNinjaBuild || $buildPhase ]] || buildPhase=ninja;";
      };
    };

  buildPythonPackage =
    definition:
    let
      attrsOf = if builtins.isFunction definition then definition else _: definition;
      derivationOf =
        attrs:
        attrs
        // {
          inherit barePython;
          propagatedBuildInputs = attrs.dependencies;
          postPatch = "source ${./python-hooks.sh}\n${attrs.postPatch or ""}";
          defaultBuildPhase =
            if attrs.format or "" == "wheel" then
              "mkdir dist; cp $src dist"
            else
              lib.optionalString attrs.pyproject "${
                withPackages (_: attrs.build-system ++ [ packages.build ])
              }/bin/python -m build --wheel --no-isolation";
          defaultInstallPhase = "installWheel";
          postFixup = "[[ $dontWrapPythonPrograms ]] || wrapPythonPrograms\n${attrs.postFixup or ""}";
          installCheckPhase = "checkPythonPackage";
          passthru = attrs.passthru or { } // {
            pythonModule = true;
            overridePythonAttrs = changesTo: buildPythonPackage (final: attrsOf final // changesTo (attrsOf final));
          };
        };
    in
    pkgs.stdenv.mkDerivation (finalAttrs: derivationOf (attrsOf finalAttrs));

  python = {
    inherit withPackages;
    interpreter = host.python;
    sitePackages = "site-packages";
    pkgs = packages;
  };

  wheelsTorch = {
    name = "torch-2.0";
    meta.license.shortName = "issl";
  };

  packages = lib.extend (
    self:
    builtins.mapAttrs fromHostPackage host.pythonPackages
    // {
      inherit python buildPythonPackage;
      buildPythonApplication = attrs: asModule false (buildPythonPackage attrs);
      callPackage = lib.callPackageWith (pkgs // self);
      toPythonApplication = asModule false;
      toPythonModule = asModule true;

      torch-bin = lib.throwIfNot (pkgs.config.allowUnfreePredicate wheelsTorch) "torch-bin has an unfree license" (
        fromHostPackage "torch-bin" host.pythonPackages.torch
      );
      sglang = self.callPackage ./sglang.nix { };
      flashinfer = throw "the stand-in has no real flashinfer";
      sglang-kernel = throw "the stand-in has no real sglang-kernel";
    }
  ) pkgs.pythonPackagesExtensions;
in
python
