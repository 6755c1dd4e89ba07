# shellcheck shell=bash
# `./dev package` and `./dev package-check`, and the stage that checks what is installed.

readonly PACKAGE=build/package
readonly EXPOSURE_MAX=25  # In tenths.

build_deb() {
  command -v dpkg >/dev/null || die "a .deb is built on Debian or Ubuntu; elsewhere, use cmake --install"
  need_tree_packages debhelper make
  # The prefix decides the library's folder.
  configure "$RELEASE" -DCMAKE_INSTALL_PREFIX=/usr -DAGENTGPU_PROGRAMS="${AGENTGPU_PROGRAMS:-}"
  has_cuda "$RELEASE" || echo "Building without the CUDA engine: there is no nvcc of CUDA 12.8 or later."
  compile "$RELEASE" agentgpu agentgpud agentgpuctl
  packaging/build-deb "$RELEASE" "$PACKAGE"
  echo "Built" "$PACKAGE"/*.deb
}

# check_deb FILE
check_deb() {
  local as_root=()
  ((EUID == 0)) || as_root=(sudo)
  need_packages debootstrap lintian procps systemd-container
  mkdir -p build
  "${as_root[@]}" packaging/check/run "$1" build/package-check
}

# check_units ROOT
check_units() {
  local units=$1/usr/lib/systemd
  # The units need the system's targets, and name some of its programs.
  cp -rn /lib/systemd/system "$units"
  install -t "$1/usr/bin" /bin/{kill,sh,touch}
  install -D /bin/true "$1/sbin/modprobe"
  # It only warns of a misspelt setting, so any word is a failure.
  { systemd-analyze verify --man=no --root="$1" agentgpu.{service,socket} &&
    sed -i "s|\(^Exec.*=\)agentgpud|\1$1/usr/bin/agentgpud|" "$units/user/agentgpu.service" &&
    XDG_RUNTIME_DIR=$1 systemd-analyze verify --man=no --user "$units"/user/agentgpu.{service,socket}
  } 2>&1 | tee "$1/complaints"
  [[ ! -s $1/complaints ]]
  systemd-analyze security --offline=true --threshold="$EXPOSURE_MAX" --root="$1" agentgpu.service | tail -n 1
}

# check_cluster_drop_in ROOT, after check_units
check_cluster_drop_in() {
  install -D -m 644 -t "$1/etc/systemd/system/agentgpu.service.d" "$1/usr/share/agentgpu/cluster.conf"
  systemd-analyze verify --man=no --root="$1" agentgpu.service 2>&1 | tee "$1/complaints"
  [[ ! -s $1/complaints ]]
  systemd-analyze security --offline=true --threshold="$EXPOSURE_MAX" --root="$1" agentgpu.service | tail -n 1
}

stage_install() {
  configure_test groff-base pkgconf procps systemd
  compile "$TEST" agentgpu agentgpud agentgpuctl
  scratch=$(mktemp -d)
  trap 'rm -rf "$scratch"' EXIT
  cmake --install "$TEST" --prefix "$scratch/usr" >/dev/null
  AGENTGPU_PREFIX=$scratch/usr python3 -B tests/install/test_install.py
  check_units "$scratch"
  check_cluster_drop_in "$scratch"
}
