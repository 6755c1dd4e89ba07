# shellcheck shell=bash
# The stages of `./dev test`. Each sets up what it needs, so any of them can run alone.

# shellcheck disable=SC2034  # For the files that source this one.
readonly LINT_STAGES=(clang-format shellcheck python-lint clang-tidy) \
  ALL_STAGES=(clang-format shellcheck python-lint scripts release ptx gpu-check asan tsan clang-tidy)
readonly SKIPPED=77
# The versions that the tree is kept clean for. A recent clang-tidy passes over system headers, which
# makes it several times as fast.
readonly CLANG_FORMAT=clang-format-14 CLANG_TIDY=clang-tidy-22

skip() {
  echo "Skipped: $1"
  exit "$SKIPPED"
}

# sources REGEX prints the project's files whose whole path, from "./", matches.
sources() {
  find . -regextype posix-extended \( -path './build*' -o -path './.*' \) -prune -o -type f -regex "$1" -print |
    sort
}

# llvm_tool NAME-VERSION sets `tool` to that or, where the system doesn't offer it, to the system's own.
llvm_tool() {
  tool=$1
  command -v "$tool" >/dev/null || (need_packages "$tool") || true
  command -v "$tool" >/dev/null && return
  tool=${1%-*}
  need_packages "$tool"
}

# Another version lays code out differently and knows other checks.
fail_unless_advice() {
  [[ $tool == "$1" || ${CI:-} == true ]] && exit 1
  skip "the tree is kept clean for $1, so this $tool's findings are only advice"
}

configure_release() {
  need_tree_packages "$@"
  configure "$RELEASE" -DAGENTGPU_WERROR=ON
  if [[ ${CI:-} == true ]] && ! has_cuda "$RELEASE"; then
    die "CI must compile the kernel, but there is no nvcc of CUDA 12.8 or later"
  fi
}

# run_ctest FOLDER [CTEST_ARGUMENT...]
run_ctest() {
  # The sanitizers of GCC 12 and 13 can't live with the address randomisation of recent kernels.
  local launcher=()
  if [[ $1 != "$RELEASE" ]] && setarch -R true 2>/dev/null; then launcher=(setarch -R); fi
  "${launcher[@]}" ctest --output-on-failure --no-tests=error --test-dir "$@"
}

stage_clang_format() {
  llvm_tool "$CLANG_FORMAT"
  sources '.*\.(c|h|cpp|hpp|cu|cuh)' | xargs -d '\n' "$tool" --dry-run --Werror ||
    fail_unless_advice "$CLANG_FORMAT"
}

stage_shellcheck() {
  need_packages shellcheck
  { sources '.*\.sh|\./scripts/gpu_check/[^.]*' && printf '%s\n' dev .ci/run; } |
    xargs -d '\n' shellcheck --external-sources
}

stage_python_lint() {
  need_python_linters
  "$VENV/bin/ruff" check .
  "$VENV/bin/ruff" format --check .
  "$VENV/bin/mypy"
}

stage_scripts() {
  need_packages binutils python3
  python3 -B -m unittest discover --start-directory tests/scripts
}

stage_release() {
  configure_release redis-server
  compile "$RELEASE"
  run_ctest "$RELEASE"
}

stage_ptx() {
  configure_release
  has_cuda "$RELEASE" || skip "there is no nvcc of CUDA 12.8 or later"
  compile "$RELEASE" kernel_ptx
  python3 scripts/check_ptx.py "$RELEASE/device/kernel.ptx"
}

stage_gpu_check() {
  configure_release
  build_gpu_check
  "$GPU_CHECK/run" "$GPU_REPORT"
  python3 scripts/check_gpu_report.py "$GPU_REPORT"
}

# This is also the build without nvcc.
stage_asan() {
  need_tree_packages redis-server
  build_sanitized build/asan address,undefined
  UBSAN_OPTIONS=print_stacktrace=1 run_ctest build/asan
}

stage_tsan() {
  need_tree_packages
  build_sanitized build/tsan thread threaded_tests
  TSAN_OPTIONS=halt_on_error=1 run_ctest build/tsan -L threaded
}

# It can't parse CUDA, so it reads every C and C++ file that the build compiles, with their headers.
stage_clang_tidy() {
  configure_release
  llvm_tool "$CLANG_TIDY"
  local file files=()
  while read -r file; do
    if grep -qF "${file#.}\"" "$RELEASE/compile_commands.json"; then files+=("$file"); fi
  done < <(sources '.*\.(c|cpp)')
  echo "${#files[@]} files"
  printf '%s\n' "${files[@]}" | xargs -d '\n' -n 1 -P "$(nproc)" "$tool" -p "$RELEASE" --quiet ||
    fail_unless_advice "$CLANG_TIDY"
}

# Goes on after a failure, so that one run shows everything that is wrong.
run_stages() {
  local stage start status outcome line summary="" failures=0
  for stage; do
    printf '\n=== %s\n' "$stage"
    start=$SECONDS
    # Under `if` or `||`, bash would ignore `set -e` inside the stage.
    set +e
    (
      set -e
      "stage_${stage//-/_}"
    )
    status=$?
    set -e
    case $status in
      0) outcome=passed ;;
      "$SKIPPED") outcome=SKIPPED ;;
      *) outcome=FAILED failures=$((failures + 1)) ;;
    esac
    printf -v line '%-13s %-8s %4d s' "$stage" "$outcome" $((SECONDS - start))
    echo "=== $line"
    summary+=$line$'\n'
  done
  printf '\n%s%-22s %4d s\n' "$summary" total "$SECONDS"
  ((failures == 0))
}
