# shellcheck shell=bash
# The build folders. build/ itself holds the product alone, and build/release what is measured or packed.
# The others are for checks, and trade speed for build time: see cmake/quick.cmake.

readonly RELEASE=build/release
readonly TEST=build/test
readonly GPU_CHECK=build/gpu-check
readonly EMULATED=build/emulated
readonly FIRST_RELEASE=build/first-release
readonly FIRST_COMMIT=5bd92ef
# shellcheck disable=SC2034  # For the files that source this one.
readonly GPU_REPORT=build/gpu-check.json

declare tool  # Set by need_llvm.

# configure FOLDER [CMAKE_ARGUMENT...]
configure() {
  local folder=$1 cache=$1/CMakeCache.txt
  shift
  if [[ ! -f $cache ]]; then
    # A folder that plain CMake has made keeps its generator.
    set -- -G Ninja "$@"
  elif command -v nvcc >/dev/null && grep -q '^CMAKE_CUDA_COMPILER:.*NOTFOUND' "$cache"; then
    # CMake would never look again.
    set -- -U CMAKE_CUDA_COMPILER "$@"
  fi
  cmake -S . -B "$folder" --log-level=WARNING "$@"
}

# With their heap on huge pages, Clang and nvcc take about an eighth less time in a virtual machine.
with_huge_pages() { GLIBC_TUNABLES=glibc.malloc.hugetlb=1 "$@"; }

# compile FOLDER [TARGET...]
compile() {
  local folder=$1
  shift
  with_huge_pages cmake --build "$folder" --parallel "${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}" ${1:+--target} "$@"
}

has_cuda() {
  grep -q '"file": ".*\.cu"' "$1/compile_commands.json"
}

build_product() {
  need_product_packages
  configure build -DAGENTGPU_TESTS=OFF -DAGENTGPU_PERF=OFF -DAGENTGPU_PROGRAMS="${AGENTGPU_PROGRAMS:-}"
  has_cuda build || echo "Building without the CUDA engine: there is no nvcc of CUDA 12.8 or later."
  compile build agentgpu agentgpud agentgpuctl
}

build_benchmarks() {
  need_tree_packages redis-server
  configure "$RELEASE" -DAGENTGPU_PROGRAMS=perf/peers/tool_loop.toml
  compile "$RELEASE" agentgpud agentgpuctl perf/all
}

# configure_python FOLDER adds the extension to a build.
configure_python() {
  need_python_tools
  configure "$1" -DAGENTGPU_PYTHON=ON -DPython_EXECUTABLE="$PWD/$VENV/bin/python"
}

# build_package FOLDER makes python/agentgpu whole, with links to what a wheel would hold.
build_package() {
  configure_python "$1"
  compile "$1" _native agentgpud agentgpuctl
  rm -f python/agentgpu/{_native*.so,bin,presets}
  ln -sr -t python/agentgpu "$1"/lib/_native*.so "$1/bin" program/presets
}

# It reads the Python package's source, and so needs no build. mkdocs.yml names the folder.
build_site() {
  need_python_tools
  # mkdocstrings lays out signatures with the ruff that it finds on the PATH.
  PATH=$PWD/$VENV/bin:$PATH NO_MKDOCS_2_WARNING=1 mkdocs build
}

has_first_release() {
  [[ -e $FIRST_RELEASE/dev ]] || git cat-file -e "$FIRST_COMMIT" 2>/dev/null
}

# From git's history, with its own script. The benchmark's drivers need its client library too.
build_first_release() {
  if [[ ! -e $FIRST_RELEASE/python/agentgpu/presets ]]; then
    mkdir -p "$FIRST_RELEASE"
    git archive "$FIRST_COMMIT" | tar -x -C "$FIRST_RELEASE"
    "$FIRST_RELEASE/dev" python
  fi
  compile "$FIRST_RELEASE/$RELEASE" agentgpu
}

build_python_benchmarks() {
  build_first_release
  build_benchmarks
  build_package "$RELEASE"
  need_postgres
  need_venv "$BENCH_VENV" scripts/bench-requirements.txt
}

build_soak() {
  configure_test
  compile "$TEST" journal_soak
}

# They are built beside the tests, whose objects they share.
build_emulated() {
  configure_test
  has_cuda "$TEST" || die "the emulator runs what nvcc makes of the kernel, but there is no nvcc of CUDA 12.8 or later"
  compile "$TEST" agentgpuctl emulated_agentgpud
  install -D -t "$EMULATED/bin" "$TEST"/{bin/agentgpuctl,emulated/bin/agentgpud}
}

# pack_gpu_check FOLDER
pack_gpu_check() {
  local programs=(agentgpud agentgpuctl oracle_test perf_agentgpud perf_mechanisms)
  if has_cuda "$1"; then programs+=(gpu_probes); fi
  compile "$1" "${programs[@]}"
  scripts/gpu_check/pack "$GPU_CHECK" "${programs[@]/#/$1/bin/}"
}

pack_emulated_gpu_check() {
  local hosts=(agentgpuctl perf_agentgpud) emulated=(agentgpud gpu_probes oracle_test perf_mechanisms)
  compile "$TEST" "${hosts[@]}" "${emulated[@]/#/emulated_}"
  scripts/gpu_check/pack "$EMULATED/gpu-check" "${hosts[@]/#/$TEST/bin/}" "${emulated[@]/#/$TEST/emulated/bin/}"
}

build_gpu_check() {
  need_tree_packages
  configure "$RELEASE"
  pack_gpu_check "$RELEASE"
}

# configure_test [PACKAGE...]
# shellcheck disable=SC2120  # The stages name packages.
configure_test() {
  need_tree_packages lld "$@"
  configure "$TEST" -DAGENTGPU_QUICK=ON -DAGENTGPU_WERROR=ON -DAGENTGPU_CHARTS_PYTHON="$PWD/$VENV/bin/python"
  if [[ ${CI:-} == true ]] && ! has_cuda "$TEST"; then
    die "CI must compile the kernel, but there is no nvcc of CUDA 12.8 or later"
  fi
}

# configure_sanitized FOLDER SANITIZERS [CMAKE_ARGUMENT...]
# Clang builds these in half of GCC's time. Assertions stay on.
configure_sanitized() {
  local flags=-fno-omit-frame-pointer
  export TSAN_OPTIONS=halt_on_error=1 UBSAN_OPTIONS=print_stacktrace=1
  need_tree_packages lld
  need_llvm "clang-$LLVM" "libclang-rt-$LLVM-dev" "llvm-$LLVM"
  CC=$tool CXX=${tool/clang/clang++} configure "$1" -DAGENTGPU_QUICK=ON -DAGENTGPU_CUDA=OFF -DAGENTGPU_PERF=OFF \
    -DAGENTGPU_SANITIZE="$2" -DCMAKE_BUILD_TYPE=None -DCMAKE_C_FLAGS="$flags" -DCMAKE_CXX_FLAGS="$flags" "${@:3}"
}

# configure_sanitized_cuda FOLDER SANITIZERS adds the CUDA engine, with the kernels of the plain build.
configure_sanitized_cuda() {
  configure_test
  if has_cuda "$TEST"; then compile "$TEST" agentgpu_kernel emulated_kernel; fi
  configure_sanitized "$@" -DAGENTGPU_CUDA=ON -DAGENTGPU_KERNELS="$PWD/$TEST/kernels"
}
