# shellcheck shell=bash
# Runs a page's sh blocks in one shell. See Interpreter in sandbox.py.
readonly page_requests=$1 page_statuses=$2
set --
set -e
while read -r -u "$page_requests" page_mode page_script; do
  # shellcheck disable=SC1090  # The scripts are the page's blocks.
  if [[ $page_mode == fails ]]; then
    # Under `if` or `||`, bash would ignore `set -e` inside the block.
    set +e
    (
      set -e
      source "$page_script"
    ) >"$page_script.out" 2>&1
    echo "$?" >&"$page_statuses"
    set -e
  else
    source "$page_script" >"$page_script.out" 2>&1
    echo 0 >&"$page_statuses"
  fi
done
