# A NixOS module for a machine that runs the GPU checks. Its NVIDIA driver is set up as usual, elsewhere.
{ config, lib, ... }:

let
  classes = import ./gpu-classes.nix;
  inherit (config.neve.gpuBuilder) class;
in
{
  options.neve.gpuBuilder.class = lib.mkOption {
    type = lib.types.nullOr (lib.types.enum (lib.attrNames classes));
    default = null;
    description = "The class of this machine's GPU, whose Hydra jobs it then takes.";
  };

  config = {
    # Declares the cuda feature, and mounts the device and the driver for the derivations that require it.
    programs.nix-required-mounts = {
      enable = true;
      presets.nvidia-gpu.enable = true;
    };
    nix.settings.system-features = lib.optional (class != null) classes.${class}.feature;
  };
}
