# nixpkgs with the overlay, once for each kind of torch.
{
  nixpkgs,
  system,
  overlay,
  allowUnfreePredicate,
}:

let
  importWith =
    config:
    import nixpkgs {
      inherit system;
      overlays = [ overlay ];
      # No cudaCapabilities: only the default list has torch in a binary cache.
      config = {
        inherit allowUnfreePredicate;
      }
      // config;
    };

  # PyTorch's wheels also hold Intel's MKL and parts of CUDA, under licences of their own.
  isFromPyTorch =
    package:
    builtins.elem (nixpkgs.lib.getName package) [
      "torch"
      "triton"
    ];
in
{
  cpu = importWith { };
  gpu = importWith { cudaSupport = true; };
  wheels = importWith {
    cudaSupport = true;
    allowUnfreePredicate = package: allowUnfreePredicate package || isFromPyTorch package;
  };
}
