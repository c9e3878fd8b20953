# What nixpkgs' hooks do to a Python package. Dependencies are found only through the files in nix-support.

buildPythonPath() {
  program_PYTHONPATH=
  local waiting=($1) seen=" " package
  while ((${#waiting[@]})); do
    package=${waiting[0]} waiting=("${waiting[@]:1}")
    [[ $seen == *" $package "* ]] && continue
    seen+="$package " program_PYTHONPATH+=$package/site-packages:
    if [[ -e $package/nix-support/propagated-build-inputs ]]; then
      waiting+=($(< $package/nix-support/propagated-build-inputs))
    fi
  done
}

patchPythonScript() {
  sed -i "1a import sys; sys.path[:0] = '$program_PYTHONPATH'.split(':')[:-1]" "$1"
}

# The wrapper puts the bare interpreter first on PATH.
wrapPythonPrograms() {
  buildPythonPath "$out $pythonPath"
  for program in $(find $out -path "$out/bin/*"); do
    patchPythonScript $program
    mv $program $program-wrapped
    printf '#!/bin/bash\nPATH=%s/bin:$PATH exec %s "$@"\n' $barePython $program-wrapped > $program
    chmod +x $program
  done
}

installWheel() {
  $barePython/bin/python -m zipfile -e dist/*.whl $out/site-packages
  mkdir $out/bin
  find $out -name entry_points.txt | xargs -r sed -n '/^\[console_scripts/,/^$/s/^\(.*\) = \(.*\):\(.*\)/\1 \2 \3/p' |
    while read -r name module function; do
      printf '#!%s\nimport %s as main\nmain.%s()\n' $barePython/bin/python $module $function > $out/bin/$name
      chmod +x $out/bin/$name
    done
}

# Each requirement must be installed or removed, and each named module must import.
checkPythonPackage() (
  cd $TMPDIR
  buildPythonPath $out
  export PYTHONPATH=$program_PYTHONPATH
  for name in $(cat $out/site-packages/*.dist-info/METADATA | sed -n '/;/d; s/^Requires-Dist: \([[:alnum:]_.-]*\).*/\1/p'); do
    [[ " $pythonRemoveDeps " == *" $name "* ]] ||
      $barePython/bin/python -S -c "import importlib.metadata as metadata; metadata.distribution('$name')"
  done
  for module in $pythonImportsCheck; do $barePython/bin/python -B -c "import $module"; done
)
