# shellcheck shell=bash
# The build folders. build/ itself holds the product alone; the others hold the whole tree.

readonly RELEASE=build/release
readonly GPU_CHECK=build/gpu-check
# shellcheck disable=SC2034  # For the files that source this one.
readonly GPU_REPORT=build/gpu-check.json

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

# compile FOLDER [TARGET...]
compile() {
  local folder=$1
  shift
  cmake --build "$folder" --parallel "${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}" ${1:+--target} "$@"
}

has_cuda() {
  grep -q '"file": ".*\.cu"' "$1/compile_commands.json"
}

build_product() {
  need_product_packages
  configure build -DAGENTGPU_TESTS=OFF -DAGENTGPU_PERF=OFF
  has_cuda build || echo "Building without the CUDA engine: there is no nvcc of CUDA 12.8 or later."
  compile build agentgpud agentgpuctl
}

build_benchmarks() {
  need_tree_packages redis-server
  configure "$RELEASE"
  compile "$RELEASE" agentgpud agentgpuctl perf/all
}

build_gpu_check() {
  need_tree_packages
  configure "$RELEASE"
  local programs=(agentgpud agentgpuctl oracle_test)
  if has_cuda "$RELEASE"; then programs+=(gpu_probes); fi
  compile "$RELEASE" "${programs[@]}"
  scripts/gpu_check/pack "$GPU_CHECK" "${programs[@]/#/$RELEASE/bin/}"
}

# build_sanitized FOLDER SANITIZERS [TARGET...]
# Assertions stay on. -O1 and bare line tables are the quickest to build and then run.
build_sanitized() {
  local flags="-O1 -g1 -fno-omit-frame-pointer"
  configure "$1" -DAGENTGPU_CUDA=OFF -DAGENTGPU_SANITIZE="$2" -DCMAKE_BUILD_TYPE=None \
    -DCMAKE_C_FLAGS="$flags" -DCMAKE_CXX_FLAGS="$flags"
  compile "$1" "${@:3}"
}
