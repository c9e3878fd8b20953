# Puts neve on Python's path under the other libraries' names. It is apart, as it collides with the real ones.
{
  buildPythonPackage,
  python,

  neve,
}:

buildPythonPackage {
  pname = "neve-compat";
  inherit (neve) version;
  pyproject = false;

  dontUnpack = true;

  installPhase = ''
    runHook preInstall
    mkdir -p $out/${python.sitePackages}
    cp -r --no-preserve=mode ${neve}/${python.sitePackages}/neve/compat/site/{*.py,*.dist-info} \
      $out/${python.sitePackages}
    runHook postInstall
  '';

  dependencies = [ neve ];

  pythonImportsCheck = [ "flashinfer" ];

  meta = {
    description = "neve as flashinfer, sgl_kernel, flash_attn, deep_gemm and ltx_kernels";
    inherit (neve.meta) license platforms;
  };
}
