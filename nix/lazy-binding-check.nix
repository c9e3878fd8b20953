# Shows the failure that hardeningDisable and the JIT's `-z lazy` each prevent.
{
  python3,
  runCommandCC,
  writeText,

  neve,
}:

let
  source = writeText "never-called.cpp" ''
    extern "C" void undefined_function();
    extern "C" __attribute__((visibility("default"))) void never_called() { undefined_function(); }
  '';
  link = name: attrs: runCommandCC "${name}.so" attrs "$CXX -shared -fPIC ${source} -o $out";
  hardened = link "hardened" { };
  lazy = link "lazy" { inherit (neve) hardeningDisable; };

  load = "python -c 'import sys, tvm_ffi; tvm_ffi.load_module(sys.argv[1])'";
  jit = "python -c 'import sys, neve.build; neve.build.Kernel(\"k\", sys.argv[1], link_flags=sys.argv[2:]).load()'";
  python = python3.withPackages (_: [ neve ]);
in
# This derivation keeps bindnow, as a user's own would.
runCommandCC "neve-lazy-binding" { nativeBuildInputs = [ python ]; } ''
  export NEVE_CACHE_DIR=$TMPDIR/cache
  refused() { ! "$@" 2> errors && grep "undefined symbol: undefined_function" errors; }

  refused ${load} ${hardened}
  ${load} ${lazy}

  refused ${jit} ${source} -Wl,-z,now
  ${jit} ${source}
  touch $out
''
