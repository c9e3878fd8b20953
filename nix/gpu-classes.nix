# The classes of GPU that are tested, and the system feature by which a builder says that it has one.
{
  ampere = {
    capability = "8.0";
    feature = "cuda-ampere";
  };
  hopper = {
    capability = "9.0";
    feature = "cuda-hopper";
  };
}
