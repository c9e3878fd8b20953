# nixpkgs with the overlay, twice: its torch is built for the CPU unless cudaSupport is set.
{ nixpkgs, system }:

let
  importWith =
    cudaSupport:
    import nixpkgs {
      inherit system;
      overlays = [ (import ../overlays) ];
      # No cudaCapabilities: only the default list has torch in a binary cache.
      config = {
        inherit cudaSupport;
        allowUnfreePredicate = nixpkgs.legacyPackages.${system}._cuda.lib.allowUnfreeCudaPredicate;
      };
    };
in
{
  cpu = importWith false;
  gpu = importWith true;
}
