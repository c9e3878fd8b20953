# Puts neve on Python's path under the other libraries' names. It is apart, as it collides with the real ones.
{
  python,
  runCommand,
  toPythonModule,

  neve,
}:

toPythonModule (
  runCommand "neve-compat-${neve.version}"
    {
      propagatedBuildInputs = [ neve ];
      meta = {
        description = "neve as flashinfer, sgl_kernel, flash_attn, deep_gemm and ltx_kernels";
        inherit (neve.meta) license platforms;
      };
    }
    ''
      mkdir -p $out/${python.sitePackages}
      cp -r ${neve}/${python.sitePackages}/neve/compat/site/{*.py,*.dist-info} $out/${python.sitePackages}
    ''
)
