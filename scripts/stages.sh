# shellcheck shell=bash
# The stages of `./dev test`. Each sets up what it needs, so any of them can run alone.

# shellcheck disable=SC2034  # For the files that source this one.
readonly LINT_STAGES=(clang-format shellcheck python-lint clang-tidy) \
  ALL_STAGES=(clang-format shellcheck scripts spin python-lint gcc install python docs ptx kernel
    planted-faults gpu-check asan tsan clang-tidy)
readonly SKIPPED=77
# Only under a path with this word does Clang's analyzer look into the files that a unit includes.
readonly TIDY=build/UnifiedSource
declare tool  # Set by need_llvm.

skip() {
  echo "Skipped: $1"
  exit "$SKIPPED"
}

# sources REGEX prints the project's files whose whole path, from "./", matches.
sources() {
  find . -regextype posix-extended \( -path './build*' -o -path './.*' \) -prune -o -type f -regex "$1" -print |
    sort
}

# Another version lays code out differently and knows other checks.
fail_unless_advice() {
  [[ $tool == "$1" || ${CI:-} == true ]] && exit 1
  skip "the tree is kept clean for $1, so this $tool's findings are only advice"
}

# run_ctest FOLDER [CTEST_ARGUMENT...] runs more tests at once than there are cores, since many sleep.
# An idle engine or client yields its core, and would hand whole time slices to clang-tidy.
run_ctest() {
  local status=0
  [[ -z $tidy_group ]] || kill -STOP -- "-$tidy_group" 2>/dev/null || true
  ctest --output-on-failure --no-tests=error --parallel "$(($(nproc) + 2))" --test-dir "$@" || status=$?
  [[ -z $tidy_group ]] || kill -CONT -- "-$tidy_group" 2>/dev/null || true
  return "$status"
}

stage_clang_format() {
  need_llvm "$CLANG_FORMAT"
  sources '.*\.(c|h|cpp|hpp|cu|cuh)' | xargs -d '\n' "$tool" --dry-run --Werror ||
    fail_unless_advice "$CLANG_FORMAT"
}

stage_shellcheck() {
  need_packages shellcheck
  { sources '.*\.sh|\./(scripts/gpu_check/|packaging/(build-|check/))[^./]*' && printf '%s\n' dev .ci/run; } |
    xargs -d '\n' shellcheck --external-sources
}

stage_python_lint() {
  need_python_tools
  "$VENV/bin/ruff" check .
  "$VENV/bin/ruff" format --check .
  "$VENV/bin/mypy"
}

stage_scripts() {
  need_packages binutils python3
  python3 -B -m unittest discover --start-directory tests/scripts
}

stage_spin() {
  need_packages gcc spin
  tests/model/check.sh build/model
}

# The product as it is shipped, under the tests that need its speed. The others run under the sanitizers.
stage_gcc() {
  configure_test graphviz prometheus redis-server systemd tmux
  need_python_tools
  need_postgres
  compile "$TEST" agentgpud agentgpuctl examples/all perf/all tests/{ctl,perf}/all \
    daemon_test journal_soak oracle_test
  if has_cuda "$TEST"; then compile "$TEST" failing_gpu_daemon; fi
  run_ctest "$TEST" -LE kernel -E '^((cluster|emulator|journal|model|program|scheduler|store)_test|scheduler_shards|fuzz_.*)$'
}

stage_python() {
  configure_test
  need_browser
  need_postgres
  need_packages libfaketime
  build_package "$TEST"
  # Or on a new machine each worker would compile the same libraries. The run below reports any error.
  PYTHONPATH="$PWD/python" "$VENV/bin/pytest" --collect-only >/dev/null || true
  env -u AGENTGPU_SOCKET PYTHONPATH="$PWD/python" "$VENV/bin/pytest" --quiet --durations=5 \
    --numprocesses "$(($(nproc) + 2))" --dist worksteal
  env -u AGENTGPU_SOCKET PYTHONPATH="$PWD/python" AGENTGPU_TEST_SHARDS=3 "$VENV/bin/pytest" --quiet \
    tests/python/test_{batches,client,runs,worker}.py
}

stage_docs() {
  configure_test pkgconf
  build_package "$TEST"
  compile "$TEST" agentgpu
  AGENTGPU_BIN=$TEST/bin "$VENV/bin/pytest" --quiet --durations=5 --numprocesses "$(($(nproc) + 1))" tests/docs
  build_site
}

need_kernel() {
  configure_test
  has_cuda "$TEST" || skip "there is no nvcc of CUDA 12.8 or later"
}

# The lines of a PTX file that say what the kernel does.
ptx_code() { sed -E 's|//.*||; /\.section/,$d; /^\s*(\.(loc|file|global)\s|$)/d' "$1"; }

stage_ptx() {
  need_kernel
  compile "$TEST" agentgpu_kernel shipped_ptx
  local file
  for file in "$TEST"/emulated/sm_*.ptx; do python3 scripts/check_ptx.py "$file"; done
  cmp <(ptx_code "$TEST/device/kernel.ptx") <(ptx_code "$TEST/emulated/sm_75.ptx") ||
    die "the PTX that the emulator runs is not that of the product's own build"
}

stage_kernel() {
  need_kernel
  compile "$TEST" agentgpuctl {cuda_host,cuda_runtime,emulated_cuda_team,emulated_oracle,scheduler}_test \
    emulated_agentgpud emulated_perf_kernel_cost journal_soak shipped_ptx
  export AGENTGPU_EMULATOR_COVERAGE=$PWD/$TEST/emulated/coverage
  rm -rf "$AGENTGPU_EMULATOR_COVERAGE"
  run_ctest "$TEST" -L kernel
  ./dev emulate --sessions 2000
  python3 scripts/kernel_coverage.py "$AGENTGPU_EMULATOR_COVERAGE"
  python3 -B perf/kernel_cost.py --check "$TEST"
}

stage_planted_faults() {
  need_kernel
  compile "$TEST" agentgpuctl {cuda_host,emulated_oracle,scheduler}_test emulated_agentgpud \
    emulated_perf_kernel_cost shipped_ptx
  python3 -B scripts/plant_faults.py "$TEST"
}

# Other stages do the same work at full size.
stage_gpu_check() {
  configure_test
  export GPU_CHECK_SMALL=1
  pack_gpu_check "$TEST"
  "$GPU_CHECK/run" "$GPU_REPORT"
  python3 scripts/check_gpu_report.py "$GPU_REPORT"
  has_cuda "$TEST" || return 0
  pack_emulated_gpu_check
  "$EMULATED/gpu-check/run" "$EMULATED/gpu-check.json"
  python3 scripts/check_gpu_report.py --status rehearsed "$EMULATED/gpu-check.json"
}

# This is also the build without nvcc, until its end. What it leaves out runs in another stage.
stage_asan() {
  # Recording 30 frames for each allocation slows a short command by a quarter.
  export ASAN_OPTIONS=${ASAN_OPTIONS:-malloc_context_size=8}
  configure_sanitized build/asan address,undefined
  need_packages graphviz prometheus systemd tmux
  need_postgres
  compile build/asan agentgpuctl {daemon,emulator,figures,journal,model,oracle,plan,program,scheduler,store}_test \
    examples/all tests/{cluster,ctl,fuzz}/all
  run_ctest build/asan -E '^(idle|journal_soak.*|oracle_shuffled|stalled_client|start_up)$'
  configure_sanitized_cuda build/asan address,undefined
  has_cuda build/asan || return 0
  compile build/asan cuda_host_test
  run_ctest build/asan -R '^(cuda_host_test|gpu_failures)$'
}

stage_tsan() {
  configure_sanitized_cuda build/tsan thread
  need_postgres
  compile build/tsan threaded_tests
  run_ctest build/tsan -L 'threaded|processes' -E '^(idle|start_up)$'
}

# run_clang_tidy REGEX [ARGUMENT...] reads the C and C++ units of the build whose path, from the root, matches.
run_clang_tidy() {
  python3 scripts/list_units.py "$TIDY" "$1" |
    with_huge_pages xargs -d '\n' -n 1 -P "$(nproc)" chrt --idle 0 "$tool" -p "$TIDY" --quiet \
      --checks=-bugprone-suspicious-include "${@:2}"
}

# It can't parse CUDA. The longest go first, so that both cores have work to the end.
stage_clang_tidy() {
  need_tree_packages
  need_llvm "clang-tidy-$LLVM"
  configure_python "$TIDY"
  # The engines include what compile_routes writes, and it is built sooner without optimisation.
  configure "$TIDY" -DCMAKE_CXX_FLAGS_RELEASE=-DNDEBUG
  compile "$TIDY" generate_compiled_routes
  local status=0
  run_clang_tidy '(?!tests/)' --config-file=.clang-tidy || status=$?
  run_clang_tidy tests/ --config-file=tests/.clang-tidy || status=$?
  ((status == 0)) || fail_unless_advice "clang-tidy-$LLVM"
}

# One go is quicker than one for each stage. Should it fail, each stage still asks for its own.
install_for_all_stages() {
  (need_tree_packages binutils chromium fonts-dejavu-core graphviz groff-base libfaketime lld pkgconf procps \
    prometheus python3-dev python3-venv redis-server shellcheck spin systemd tmux "$CLANG_FORMAT" "clang-tidy-$LLVM" \
    "libclang-rt-$LLVM-dev" "llvm-$LLVM") || true
}

# run_stage STAGE sets `status`.
run_stage() {
  # Under `if` or `||`, bash would ignore `set -e` inside the stage.
  set +e
  (
    set -e
    "stage_${1//-/_}"
  )
  status=$?
  set -e
}

# clang-tidy gets only the time that nothing else wants, such as while one linter runs. So it starts first.
start_clang_tidy() {
  mkdir -p build
  set -m
  {
    run_stage clang-tidy
    exit "$status"
  } </dev/null >build/clang-tidy.log 2>&1 &
  tidy_group=$!
  set +m
  trap 'kill -KILL -- "-$tidy_group"' EXIT
}

finish_clang_tidy() {
  status=0
  wait "$tidy_group" || status=$?
  trap - EXIT
  tidy_group=""
  cat build/clang-tidy.log
}

# Goes on after a failure, so that one run shows everything that is wrong.
run_stages() {
  local stage start status outcome line summary="" failures=0
  tidy_group=""
  # The tests start Python hundreds of times, and each would compile every library that it imports.
  unset PYTHONDONTWRITEBYTECODE
  if [[ $* == "${ALL_STAGES[*]}" ]]; then
    install_for_all_stages
    start_clang_tidy
  fi
  for stage; do
    printf '\n=== %s\n' "$stage"
    start=$SECONDS
    if [[ $stage == clang-tidy && -n $tidy_group ]]; then finish_clang_tidy; else run_stage "$stage"; fi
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
