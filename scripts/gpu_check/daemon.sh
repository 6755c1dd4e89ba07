# shellcheck shell=bash
# A private daemon, for the parts of `run`, which sets their time limit, makes $TMPDIR and ends whatever they leave.

bin=$(dirname "$0")/bin
export AGENTGPU_SOCKET=$TMPDIR/socket

# sized FULL SMALL
sized() { if [[ -z ${GPU_CHECK_SMALL:-} ]]; then echo "$1"; else echo "$2"; fi; }

die() {
  echo "$1" >&2
  exit 1
}

# start_daemon ENGINE [FLAG...]
start_daemon() {
  "$bin/agentgpud" --engine "$@" >&2 &
  daemon=$!
  local status
  # Exit code 3 means that no daemon answers yet.
  until status=$("$bin/agentgpuctl" --json status 2>&1); do
    if (($? != 3)) || ! kill -0 "$daemon" 2>/dev/null; then die "$status"; fi
    sleep 0.02
  done
}

# The processor time of all its threads. /proc counts in hundredths of a second.
daemon_cpu_ns() {
  local stat fields
  stat=$(<"/proc/$daemon/stat")
  read -ra fields <<<"${stat##*) }"
  echo $(((fields[11] + fields[12]) * 10000000))
}

# finish FIGURES stops the daemon, and prints the figures and its last status as one JSON object.
finish() {
  local status
  status=$("$bin/agentgpuctl" --json status)
  kill -TERM "$daemon"
  wait "$daemon"
  printf '{"bench":%s,"status":%s}\n' "$1" "$status"
}
