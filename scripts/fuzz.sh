# shellcheck shell=bash
# `./dev fuzz`. Each target's corpus stays in build/fuzz/corpus/, so a run goes on from the last one.

readonly FUZZ=build/fuzz
# shellcheck disable=SC2034  # For the files that source this one.
readonly FUZZ_TARGETS=(compiler socket rings journal store peers)

# fuzz SECONDS TARGET... stops at the first finding.
fuzz() {
  local seconds=$1 target dictionary
  shift
  configure_sanitized "$FUZZ" address,undefined -DAGENTGPU_FUZZ=ON
  compile "$FUZZ" "${@/#/fuzz_}"
  for target; do
    printf '\n=== %s\n' "$target"
    mkdir -p "$FUZZ"/{corpus,findings}/"$target"
    dictionary=tests/fuzz/$target.dict
    [[ -f $dictionary ]] || dictionary=""
    # -close_fd_mask hides the daemon's log. To see it, run the program with a finding as its argument.
    "$FUZZ/bin/fuzz_$target" "$FUZZ/corpus/$target" ${dictionary:+"-dict=$dictionary"} -max_total_time="$seconds" \
      -max_len=16384 -len_control=0 -timeout=60 -close_fd_mask=2 -print_final_stats=1 \
      -artifact_prefix="$FUZZ/findings/$target/"
  done
}
