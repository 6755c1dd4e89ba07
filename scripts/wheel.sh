# shellcheck shell=bash
# `./dev wheel`. It compiles everything twice, which is why it is no stage of `./dev test`.

readonly WHEEL=build/wheel
readonly RUNTIMES='lib(c|dl|gcc_s|m|pthread|rt|stdc\+\+)\.so\.[0-9]+|ld-linux-.*'

# fresh_pip FOLDER ARGUMENT... runs pip in a new virtual environment.
fresh_pip() {
  python3 -m venv "$1"
  "$1/bin/pip" --disable-pip-version-check --quiet "${@:2}"
}

# check_elf FILE
check_elf() {
  local dynamic sections needed
  dynamic=$(readelf --dynamic "$1")
  sections=$(readelf --sections "$1")
  needed=$(sed -n 's/.*(NEEDED).*\[\(.*\)\]/\1/p' <<<"$dynamic")
  echo "${1##*/} needs ${needed//$'\n'/ }"
  if grep -Evx "$RUNTIMES" <<<"$needed"; then die "${1##*/} needs more than the C and C++ runtimes"; fi
  [[ ! $dynamic =~ \((RPATH|RUNPATH)\) ]] || die "${1##*/} looks for libraries in a folder of its own"
  [[ $sections != *.symtab* ]] || die "${1##*/} is not stripped"
}

# check_contents WHEEL FOLDER
check_contents() {
  local file elves=0
  python3 -m zipfile --extract "$1" "$2"
  while read -r file; do
    cmp -s -n 4 "$file" <(printf '\177ELF') || continue
    check_elf "$file"
    elves=$((elves + 1))
  done < <(find "$2" -type f | sort)
  ((elves == 3)) || die "the wheel has $elves compiled files, and should have the extension and two programs"
  for file in "$2"/agentgpu/{py.typed,_native.pyi,presets/tool_loop.toml} \
    "$2"/*.dist-info/licenses/{LICENSE,NOTICE,linked/{LGPL-2.1,libcsv,libncurses,libyajl,nanobind,robin-map,zlib1g}}; do
    [[ -f $file ]] || die "the wheel lacks ${file#"$2"/}"
  done
}

# try_installation FOLDER REQUIREMENT
try_installation() (
  printf '\n=== pip install %s\n' "$2"
  fresh_pip "$1/venv" install "$2"
  cp examples/python/quick_start.py "$1"
  cd "$1" || exit
  unset AGENTGPU_SOCKET PYTHONPATH
  export XDG_RUNTIME_DIR=$1
  venv/bin/agentgpud --version
  venv/bin/agentgpuctl check tool_loop
  timeout 120 venv/bin/python quick_start.py
)

# try_cluster FOLDER has the installation there join a cluster, with the system's libpq and OpenSSL.
try_cluster() {
  printf '\n=== a cluster\n'
  PYTHONPATH=$PWD/tests/python XDG_RUNTIME_DIR=$1 timeout 120 "$1/venv/bin/python" -B - <<'PYTHON'
from agentgpu import Agent, Runtime
from clusters import Postgres

with Postgres() as server:
    url = server.url()
    with Runtime(url, advertise="127.0.0.1:0") as leader, Runtime(url, never_lead=True) as relay:
        Agent(lambda request: "relayed", runtime=relay).run("?", key="k")
        assert leader.get("k").text == "relayed"
PYTHON
}

# check_missing_libraries FOLDER has CMake look for them in an empty folder.
check_missing_libraries() {
  local output wanted="apt-get install libcsv-dev libfmt-dev liblz4-dev libpq-dev libncurses-dev libssl-dev"
  wanted+=" libsqlite3-dev libtomlplusplus-dev liburing-dev libxxhash-dev libyajl-dev zlib1g-dev"
  mkdir -p "$1/root"
  if output=$(CMAKE_ARGS="-DCMAKE_FIND_ROOT_PATH=$1/root -DCMAKE_FIND_ROOT_PATH_MODE_INCLUDE=ONLY" \
    fresh_pip "$1/venv" wheel --no-deps --wheel-dir "$1" . 2>&1); then
    die "the wheel was built without its libraries"
  fi
  grep -F -B 3 "$wanted" <<<"$output" || die "a build without libraries does not name them: $output"
}

build_and_try_wheel() {
  need_product_packages binutils git python3 python3-dev python3-venv
  need_postgres
  if ((EUID == 0)) && [[ -e /run/agentgpu/agentgpu.sock ]]; then
    die "the quick start would use the daemon in /run/agentgpu, and not the wheel's; run this as another user"
  fi
  scratch=$(mktemp -d)
  trap 'rm -rf "$scratch"' EXIT

  echo "=== without libraries"
  check_missing_libraries "$scratch/missing"

  printf '\n=== the wheel\n'
  rm -rf "$WHEEL"
  fresh_pip "$scratch/builder" wheel --no-deps --wheel-dir "$WHEEL" .
  local wheel=("$PWD/$WHEEL"/*.whl)
  check_contents "${wheel[0]}" "$scratch/contents"
  try_installation "$scratch/from-wheel" "${wheel[0]}"
  try_cluster "$scratch/from-wheel"
  try_installation "$scratch/from-git" "git+file://$PWD"
  printf '\nBuilt and tried %s, of %s KiB\n' "${wheel[0]}" "$(du -k --apparent-size "${wheel[0]}" | cut -f 1)"
}
