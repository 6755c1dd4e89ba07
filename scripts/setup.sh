# shellcheck shell=bash
# What ./dev installs, and only when it is missing.

readonly VENV=build/venv
# shellcheck disable=SC2034  # For the files that source this one.
readonly BENCH_VENV=build/bench-venv
# The versions that the tree is kept clean for. A recent clang-tidy passes over system headers, which
# makes it several times as fast.
# shellcheck disable=SC2034  # For the files that source this one.
readonly LLVM=22 CLANG_FORMAT=clang-format-14
readonly UV=0.14.0
# These packages would start a service, now and at every boot. The tests start servers of their own.
readonly SERVERS='pgbouncer|postgresql|prometheus|redis-server'

PATH=$PATH:/usr/local/cuda/bin

die() {
  echo "dev: $1" >&2
  exit 1
}

need_packages() {
  # On another family of systems, CMake names whatever is missing.
  command -v dpkg-query >/dev/null || return 0

  local package missing=() as_root=()
  for package; do
    [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed* ]] || missing+=("$package")
  done
  ((${#missing[@]} > 0)) || return 0

  if ((EUID != 0)); then
    command -v sudo >/dev/null || die "there is no sudo; as root, run: apt-get install ${missing[*]}"
    as_root=(sudo)
  fi
  echo "Installing ${missing[*]}"
  local apt=("${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=120)
  # One broken source fails the update, though ours may all be there.
  "${apt[@]}" update || true

  local status=0 units=()
  for package in "${missing[@]}"; do
    if [[ -d /run/systemd/system && $package =~ ^($SERVERS)$ ]]; then units+=("$package.service"); fi
  done
  ((${#units[@]} == 0)) || "${as_root[@]}" systemctl --quiet mask --runtime "${units[@]}"
  "${apt[@]}" install --no-install-recommends "${missing[@]}" || status=$?
  ((${#units[@]} == 0)) || "${as_root[@]}" systemctl --quiet unmask --runtime "${units[@]}"
  ((status == 0)) || die "could not install ${missing[*]}"
  ((${#units[@]} == 0)) || "${as_root[@]}" systemctl --quiet disable "${units[@]}"
}

# Each takes further packages, to install them in the same go.
need_product_packages() {
  need_packages g++ cmake ninja-build libboost-dev libcli11-dev libcsv-dev libfmt-dev liblz4-dev \
    libtomlplusplus-dev liburing-dev libxxhash-dev libyajl-dev nlohmann-json3-dev zlib1g-dev \
    libcivetweb-dev libncurses-dev libpq-dev libsqlite3-dev libssl-dev libsystemd-dev prometheus-cpp-dev "$@"
}

need_tree_packages() {
  need_product_packages doctest-dev libhiredis-dev python3 "$@"
}

# need_llvm TOOL-VERSION [PACKAGE...] sets `tool` to that or, where the system doesn't offer that version,
# to the system's own.
need_llvm() {
  tool=$1
  (need_packages "$@") && command -v "$tool" >/dev/null && return
  tool=${1%-*}
  need_packages "${@//-[0-9][0-9]/}"
}

# need_venv FOLDER REQUIREMENTS. Two stages may ask at once.
need_venv() (
  mkdir -p build
  exec 9>"$1.lock"
  flock 9
  # The copy is made last, so an interrupted installation starts over.
  cmp -s "$2" "$1/requirements.txt" && return
  need_packages python3 python3-dev python3-venv
  python3 -m venv --clear "$1"
  # Most modules are never imported, so compiling them all would waste time.
  local pip=("$1/bin/pip" install --quiet --disable-pip-version-check --no-compile)
  # uv takes a fifth of pip's time, but does not read pip's settings, such as a mirror.
  { "${pip[@]}" "uv==$UV" && "$1/bin/uv" pip install --quiet --no-cache --python "$1" -r "$2"; } ||
    "${pip[@]}" -r "$2"
  cp "$2" "$1/requirements.txt"
)

# Playwright drives it, and downloads no browser of its own.
need_browser() { need_packages chromium fonts-dejavu-core libseccomp2; }

need_python_tools() { need_venv "$VENV" scripts/requirements.txt; }
