# shellcheck shell=bash
# What `./dev bench` installs for the parts `workflows` and `agents`, which report a peer that can't be had as skipped.

readonly TEMPORAL=build/temporal TEMPORAL_CLI_VERSION=1.7.0

need_postgres() {
  compgen -G '/usr/lib/postgresql/*/bin/postgres' >/dev/null || command -v postgres >/dev/null ||
    need_packages postgresql
}

# Debian has no Temporal, and conda-forge has.
need_temporal() {
  [[ -x $TEMPORAL/bin/temporal ]] && return
  if ! command -v micromamba >/dev/null; then
    command -v temporal >/dev/null || echo "To measure Temporal, put temporal or micromamba on the PATH."
    return
  fi
  echo "Installing Temporal's command line in $TEMPORAL"
  micromamba create --quiet --yes --no-rc --prefix "$PWD/$TEMPORAL" --override-channels \
    --channel conda-forge "temporalio-cli=$TEMPORAL_CLI_VERSION"
}

# A failure only leaves its peer out. Under `||`, bash would ignore `set -e` inside the command.
try_to() {
  set +e
  (
    set -e
    "$@"
  )
  local status=$?
  set -e
  ((status == 0)) || echo "Going on, though this failed: $*"
}

# runs_part "PART..." [FLAG...] tells whether `./dev bench` with those flags runs one of the parts.
runs_part() {
  local part
  for part in $1; do
    if is_among "$part" "${@:2}"; then return 0; fi
  done
  ! is_among --only "${@:2}" && ! is_among --help "${@:2}"
}

need_peers() {
  try_to need_packages strace
  try_to need_postgres
  try_to need_temporal
  try_to need_venv "$BENCH_VENV" scripts/bench-requirements.txt
  build_package "$RELEASE"
}
