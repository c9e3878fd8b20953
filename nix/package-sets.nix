# nixpkgs with the overlay, twice: its torch is built for the CPU unless cudaSupport is set.
{
  nixpkgs,
  system,
  allowUnfreePredicate,
}:

let
  importWith =
    cudaSupport:
    import nixpkgs {
      inherit system;
      overlays = [ (import ../overlays) ];
      # No cudaCapabilities: only the default list has torch in a binary cache.
      config = { inherit allowUnfreePredicate cudaSupport; };
    };
in
{
  cpu = importWith false;
  gpu = importWith true;
}
