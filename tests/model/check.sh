#!/usr/bin/env bash
# check.sh FOLDER [MODEL...] searches every state of the models, with FOLDER for spin's files. Each must pass
# as it is, and fail in the expected way without each precaution.
set -euo pipefail

here=$(dirname "$(readlink -f "$0")")
mkdir -p "$1"
cd "$1"
failures=0

# search OPTIMISATION SETTING... leaves spin's report in `report`. A later setting replaces an earlier one.
search() {
  local setting name definitions=()
  local -A values=([SLOTS]=1 [GPU]=0 [DURABLE]=0 [PAUSE]=0 [DOZE]=0 [RECORDS]=0 [LOSS]=0 [PAYLOADS]=0
    [WITHOUT]=NOTHING)
  for setting in "${@:2}"; do values[${setting%=*}]=${setting#*=}; done
  for name in "${!values[@]}"; do definitions+=("-D$name=${values[$name]}"); done
  spin "${definitions[@]}" -a "$here/$model.pml"
  gcc -w "$1" -DSAFETY -o pan pan.c
  report=$(./pan -n -w22 -m1000000)
}

judge() {
  printf '%-6s %s\n' "$1" "$model $2"
  [[ $1 == ok ]] && return
  echo "$report"
  failures=$((failures + 1))
}

passes() {
  local verdict=FAILED states=""
  search -O1 "$@"
  [[ $report == *"errors: 0"* && ! $report =~ (too\ small|not\ completed) ]] && verdict=ok
  [[ $report =~ ([0-9]+)\ states,\ stored ]] && states=${BASH_REMATCH[1]}
  judge "$verdict" "passes in $states states: $*"
}

# fails ERROR SETTING...
fails() {
  local verdict=FAILED
  search -O0 "${@:2}"
  [[ $report == *"pan:1: $1"* ]] && verdict=ok
  judge "$verdict" "fails with $1: ${*:2}"
}

check_handshake() {
  passes SLOTS=2
  passes PAUSE=1
  passes DURABLE=1
  passes GPU=1
  passes GPU=1 DOZE=1
  passes GPU=1 DURABLE=1
  passes RECORDS=1 SLOTS=2
  passes RECORDS=1 SLOTS=2 GPU=1 DURABLE=1

  for precaution in RING_FENCE PARK_FENCE SLEEP_FENCE WAKE_FENCE ROOM_BELL LAST_ROUND HEAD_FIRST; do
    fails "invalid end state" WITHOUT=$precaution
  done
  fails "invalid end state" WITHOUT=WAKE_FENCE DURABLE=1
  fails "invalid end state" WITHOUT=TAIL_FIRST GPU=1
  for precaution in DOZE_FENCE DOZE_BELL KEPT_BELL; do
    fails "invalid end state" WITHOUT=$precaution GPU=1 DOZE=1
  done
  fails "invalid end state" WITHOUT=OWED_ROUND PAUSE=1
  fails "assertion violated" WITHOUT=INPUT_RELEASE RECORDS=1
  fails "assertion violated" WITHOUT=DECISION_RELEASE RECORDS=1
  fails "assertion violated" WITHOUT=SYNC_FIRST DURABLE=1
}

check_takeover() {
  passes LOSS=0
  passes LOSS=1

  for precaution in FENCE KEY_SHARE; do
    fails "assertion violated (database.holder==term)" WITHOUT=$precaution
  done
  fails "assertion violated (database.holder==term)" WITHOUT=RANDOM_TOKEN LOSS=1
  fails "assertion violated (database.block[" WITHOUT=LAST_ROW LOSS=1
  for precaution in NEXT_TERM KNOWN_TERM; do
    fails "assertion violated ((seen_block[" WITHOUT=$precaution LOSS=1
  done
  for precaution in IDLE STOP_IN_DOUBT LEASE_FIRST; do
    fails "assertion violated" WITHOUT=$precaution
  done
}

check_eviction() {
  passes PAYLOADS=0
  passes PAYLOADS=1

  for precaution in MARGIN STAMP IS_HELD ASKED_FIRST LATE_VOUCH; do
    fails "assertion violated" WITHOUT=$precaution
  done
  for precaution in STORE_FENCE DISMISS_FIRST INBOX_LAST KNOWN_CLIENT; do
    fails "assertion violated" WITHOUT=$precaution PAYLOADS=1
  done
}

(($# > 1)) || set -- "$1" handshake takeover eviction
for model in "${@:2}"; do "check_$model"; done
((failures == 0))
