# What neve.jax calls its kernels through. Its wheel serves every Python.
{
  lib,
  autoPatchelfHook,
  buildPythonPackage,
  fetchurl,
  stdenv,

  # dependencies
  apache-tvm-ffi,
  jax,
}:

let
  version = "0.1.3";
  cpu = stdenv.hostPlatform.parsed.cpu.name;
  wheels = {
    aarch64 = {
      folder = "3c/79/2fa9383f7661a488d1b48e1fece1d1c269fd67bb3714a6a38f1ca78602ee";
      sha256 = "1be7ae9835d8af983d530a588ed827fa9ad51e6585cd18939ba22ff81bcb8e11";
    };
    x86_64 = {
      folder = "a6/6e/87f2cd87be34184c26c3b23c6ce55d9110761e523b5a8a712d115d871514";
      sha256 = "96d339979da2eb3cd82fb7d4bea93aa513783d2ebedf59ce356b617eb7e8481e";
    };
  };
  file = "jax_tvm_ffi-${version}-py3-none-manylinux_2_24_${cpu}.manylinux_2_28_${cpu}.whl";
in
buildPythonPackage {
  pname = "jax-tvm-ffi";
  inherit version;
  format = "wheel";

  src = fetchurl {
    url = "https://files.pythonhosted.org/packages/${wheels.${cpu}.folder}/${file}";
    inherit (wheels.${cpu}) sha256;
  };

  nativeBuildInputs = [ autoPatchelfHook ];
  buildInputs = [ (lib.getLib stdenv.cc.cc) ];
  # Importing tvm_ffi has loaded it by then.
  autoPatchelfIgnoreMissingDeps = [ "libtvm_ffi.so" ];

  dependencies = [
    apache-tvm-ffi
    jax
  ];

  pythonImportsCheck = [ "jax_tvm_ffi" ];

  meta = {
    description = "Calls tvm-ffi's functions from JAX";
    license = lib.licenses.asl20;
    platforms = lib.platforms.linux;
    sourceProvenance = [ lib.sourceTypes.binaryNativeCode ];
  };
}
