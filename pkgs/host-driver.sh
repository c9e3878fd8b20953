# Only the driver's libraries are linked, as the rest of their folder would replace Nix's C library.
neve_use_host_driver() {
  [ -e /run/opengl-driver/lib/libcuda.so.1 ] && return
  local folder=${XDG_RUNTIME_DIR:-${XDG_CACHE_HOME:-$HOME/.cache}}/neve-host-driver found= ldconfig name rest
  # Nix's own ldconfig may come first on the path, and knows nothing of the host.
  for ldconfig in ldconfig /sbin/ldconfig; do
    while read -r name rest; do
      # An entry names its architecture in parentheses, unless it is a 32-bit library's.
      case "$name $rest" in
        "libcuda.so.1 ("*"64)"* | libnvidia-*" ("*"64)"* | "libdxcore.so ("*"64)"*)
          mkdir -p "$folder" && ln -sfn "${rest#*=> }" "$folder/$name" && found=1
          ;;
      esac
    done < <("$ldconfig" -p 2> /dev/null)
    if [ -n "$found" ]; then
      export LD_LIBRARY_PATH=$folder${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
      return
    fi
  done
}
neve_use_host_driver
