# Gives vLLM and SGLang neve in place of the libraries that it stands in for. It needs overlays.default too.
_: prev:

let
  inherit (prev) lib;

  # The engines' arguments, which but for the first are also the names that their wheels require.
  replaced = [
    "flashinfer"
    "flashinfer-python"
    "flash-attn-4"
    "sgl-deep-gemm"
    "sgl-fa3"
    "sglang-kernel"
  ];

  onNeve =
    pythonPackages: engine:
    let
      arguments = builtins.intersectAttrs (lib.functionArgs engine.override) (
        lib.genAttrs replaced (_: pythonPackages.neve-compat)
      );
    in
    (engine.override arguments).overridePythonAttrs (old: {
      pythonRemoveDeps = old.pythonRemoveDeps or [ ] ++ replaced ++ [ "flashinfer_python" ];
    });
in
{
  pythonPackagesExtensions = prev.pythonPackagesExtensions ++ [
    (
      pythonPackages: earlier:
      builtins.mapAttrs (_: onNeve pythonPackages) (
        builtins.intersectAttrs {
          sglang = null;
          vllm = null;
        } earlier
      )
    )
  ];
}
