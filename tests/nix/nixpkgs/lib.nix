rec {
  inherit (builtins)
    attrNames
    attrValues
    concatMap
    filter
    mapAttrs
    partition
    ;

  optional = condition: value: if condition then [ value ] else [ ];
  optionalString = condition: text: if condition then text else "";
  concatMapStrings = textOf: values: builtins.concatStringsSep "" (map textOf values);
  throwIfNot = condition: message: if condition then value: value else throw message;
  getName = package: (builtins.parseDrvName package.name).name;
  functionArgs = function: function.__functionArgs or (builtins.functionArgs function);
  optionalAttrs = condition: attrs: if condition then attrs else { };
  genAttrs =
    names: valueOf:
    builtins.listToAttrs (
      map (name: {
        inherit name;
        value = valueOf name;
      }) names
    );
  mapAttrs' = entryOf: attrs: builtins.listToAttrs (attrValues (mapAttrs entryOf attrs));
  getLib = package: package.lib or package;
  remove = unwanted: builtins.filter (value: value != unwanted);
  versionAtLeast = version: least: builtins.compareVersions version least >= 0;
  versionOlder = version: other: !versionAtLeast version other;
  versions.major = version: builtins.head (builtins.splitVersion version);
  warnIf = condition: message: if condition then builtins.warn message else value: value;
  escapeShellArg = text: "'${builtins.replaceStrings [ "'" ] [ "'\\''" ] text}'";
  importJSON = path: builtins.fromJSON (builtins.readFile path);
  importTOML = path: fromTOML (builtins.readFile path);
  getExe' = package: name: "${package}/bin/${name}";
  getExe = package: getExe' package package.meta.mainProgram;

  # Enough of the module system to call a module.
  mkOption = option: option;
  types = {
    enum = values: value: builtins.elem value values;
    nullOr = accepts: value: value == null || accepts value;
  };

  licenses.asl20.free = true;
  sourceTypes.binaryNativeCode = { };
  platforms.linux = [ "x86_64-linux" ];

  fileset = {
    unions = map (path: if builtins.pathExists path then toString path else throw "no such file: ${toString path}");
    fileFilter =
      wanted: folder:
      concatMap (
        name:
        let
          path = folder + "/${name}";
          hasExt = extension: builtins.match ".*[.]${extension}" name != null;
        in
        if builtins.readFileType path == "directory" then
          fileset.fileFilter wanted path
        else
          optional (wanted { inherit name hasExt; }) (toString path)
      ) (attrNames (builtins.readDir folder));
    toSource =
      { root, fileset }:
      let
        within = outer: inner: builtins.substring 0 (builtins.stringLength outer + 1) "${inner}/" == "${outer}/";
        members = if builtins.isList fileset then fileset else [ (toString fileset) ];
      in
      builtins.path {
        name = "source";
        path = root;
        filter = path: _: builtins.any (member: within member path || within path member) members;
      };
  };

  # Not nixpkgs' own: packages, with all that they propagate.
  withPropagated =
    packages:
    let
      node = package: {
        key = builtins.unsafeDiscardStringContext "${package}";
        inherit package;
      };
    in
    map (found: found.package) (
      builtins.genericClosure {
        startSet = map node packages;
        operator = found: map node (found.package.propagatedBuildInputs or [ ]);
      }
    );

  # The fixed point of a set's definition and its overlays.
  extend =
    base: overlays:
    let
      final = builtins.foldl' (prev: overlay: prev // overlay final prev) (base final) overlays;
    in
    final;

  makeOverridable =
    function: arguments:
    let
      result = function arguments;
      override = {
        __functor = _: changes: makeOverridable function (arguments // changes);
        __functionArgs = functionArgs function;
      };
    in
    (if builtins.isFunction result then { __functor = _: result; } else result) // { inherit override; };

  callPackageWith =
    scope: file: arguments:
    let
      function = import file;
    in
    makeOverridable function (builtins.intersectAttrs (builtins.functionArgs function) scope // arguments);
}
