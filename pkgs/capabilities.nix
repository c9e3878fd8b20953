# The capabilities to build for: those asked for, else the user's config.cudaCapabilities, else the pin.
# They are an argument of neve's own packages, as setting the config rebuilds torch.
{ lib, config }:
asked:

let
  configured = config.cudaCapabilities or [ ];
  pinned = (lib.importJSON ../src/neve/build/packaged.json).archs;
  listed =
    if asked != null then
      asked
    else if configured != [ ] then
      configured
    else
      pinned;

  inherit (lib.partition (capability: lib.versionAtLeast capability "7.5") listed) right wrong;
  tooOld = "neve needs compute capability 7.5 or later, but cudaCapabilities lists ${toString wrong}";
in
if right == [ ] then throw "${tooOld} only" else lib.warnIf (wrong != [ ]) tooOld right
