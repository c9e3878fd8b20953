# The classes of GPU that are tested: the capabilities whose modules serve each, and the system feature by which a
# builder says that it has one.
builtins.mapAttrs
  (name: capabilities: {
    inherit capabilities;
    feature = "cuda-${name}";
  })
  {
    ampere = [ "8.0" ];
    ada = [
      "8.0"
      "8.9"
    ];
    hopper = [ "9.0" ];
    blackwell = [ "10.0" ];
    blackwell-rtx = [ "12.0" ];
  }
