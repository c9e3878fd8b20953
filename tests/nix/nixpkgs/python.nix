# The host's interpreter, with a store path for each package. A package sees only what it declares.
{
  pkgs,
  host,
  fromHost,
}:

let
  inherit (pkgs) lib;

  closure =
    packages:
    let
      node = package: {
        key = builtins.unsafeDiscardStringContext package.outPath;
        inherit package;
      };
    in
    map (found: found.package) (
      builtins.genericClosure {
        startSet = map node packages;
        operator = found: map node found.package.dependencies;
      }
    );
  pathOf = packages: builtins.concatStringsSep ":" (map (package: "${package}/site-packages") (closure packages));

  withPackages =
    choose:
    pkgs.writeShellScriptBin "python" ''
      PYTHONPATH=''${PYTHONPATH:+$PYTHONPATH:}${pathOf (choose packages)} exec ${host.python} "$@"
    '';

  fromHostPackage =
    name: package:
    pkgs.runCommand name {
      passthru.dependencies = map (dependency: packages.${dependency}) package.requires;
      # What a rebuild of nixpkgs' torch depends on.
      cudaSupport = name == "torch" && pkgs.config.cudaSupport;
      cudaCapabilities = if name == "torch" then pkgs.config.cudaCapabilities else [ ];
    } "mkdir $out; ln -s ${fromHost package.path} $out/site-packages";

  buildPythonPackage =
    definition:
    pkgs.stdenv.mkDerivation (
      finalAttrs:
      let
        attrs = definition finalAttrs;
        builder = withPackages (_: attrs.build-system ++ [ packages.build ]);
        interpreter = withPackages (_: attrs.dependencies);
      in
      attrs
      // {
        buildPhase = "${builder}/bin/python -m build --wheel --no-isolation";
        installPhase = ''
          ${host.python} -m zipfile -e dist/*.whl $out/site-packages
          mkdir $out/bin
          sed -n 's/^\(.*\) = \(.*\):\(.*\)/\1 \2 \3/p' $out/site-packages/*.dist-info/entry_points.txt |
            while read -r name module function; do
              printf '#!/bin/bash\nPYTHONPATH=%s exec %s -c "import %s as m; m.%s()" "$@"\n' \
                $out/site-packages ${interpreter}/bin/python $module $function > $out/bin/$name
              chmod +x $out/bin/$name
            done
          cd $TMPDIR
          for module in $pythonImportsCheck; do
            PYTHONPATH=$out/site-packages ${interpreter}/bin/python -B -c "import $module"
          done
        '';
      }
    );

  python = {
    inherit withPackages;
    sitePackages = "site-packages";
    pkgs = packages;
  };

  packages = lib.extend (
    self:
    builtins.mapAttrs fromHostPackage host.pythonPackages
    // {
      inherit python buildPythonPackage;
      # The real one is large, and its tests run outside the sandbox.
      jax = pkgs.runCommand "jax" { passthru.dependencies = [ ]; } "mkdir $out";
      callPackage = lib.callPackageWith (pkgs // self);
      toPythonApplication = package: package;
      toPythonModule = package: package // { dependencies = package.propagatedBuildInputs; };
    }
  ) pkgs.pythonPackagesExtensions;
in
python
