# What makes the builds of `./dev test` quick: a precompiled header, and no more optimisation than pays.
# clang-tidy reads every unit without that header, so it can't hide a missing include.

add_link_options(-fuse-ld=lld)

if(CMAKE_CXX_COMPILER_ID STREQUAL Clang)
  # Clang warns of what libstdc++ 12 itself calls in std::stable_sort.
  add_compile_options(-Wno-deprecated-declarations)
  if(AGENTGPU_SANITIZE MATCHES address AND NOT AGENTGPU_FUZZ)
    # These two checks add much code, so they are left to `./dev fuzz`: returned frames, and UBSan in libraries.
    file(CONFIGURE OUTPUT ignored.txt CONTENT "[undefined]\nsrc:/usr/include/*\nsrc:/usr/lib/*\n")
    set(flags -fsanitize-address-use-after-return=never -fsanitize-ignorelist=${PROJECT_BINARY_DIR}/ignored.txt)
    add_compile_options("$<$<COMPILE_LANGUAGE:C,CXX>:${flags}>")
  endif()
else()
  # In KiB. By default GCC spends a tenth of a large unit's time collecting garbage.
  add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:--param=ggc-min-heapsize=2000000>")
endif()

# Optimising these would take longer than running them.
set(seldom_run "^(agentgpuctl|agentgpu_command|agentgpu_run_commands|compile_routes|oracle_reader|write_samples|nanobind.*|(cluster|cuda_host|cuda_runtime|daemon|emulator|journal|model|program|scheduler)_test)$")

function(optimisation_of target result)
  get_target_property(folder ${target} SOURCE_DIR)
  cmake_path(RELATIVE_PATH folder BASE_DIRECTORY ${PROJECT_SOURCE_DIR})
  if(AGENTGPU_SANITIZE STREQUAL thread)
    string(APPEND seldom_run "|^agentgpu_(compiler|program|daemon|journal)$")
  endif()
  if(target MATCHES "${seldom_run}")
    set(${result} -O0 PARENT_SCOPE)
  elseif(target MATCHES "^(emulator|oracle_cpu_engine)$" AND NOT AGENTGPU_SANITIZE MATCHES address)
    set(${result} -O3 PARENT_SCOPE)
  elseif(AGENTGPU_SANITIZE OR folder MATCHES "^(ctl|examples|perf|python|tests)")
    set(${result} -O1 PARENT_SCOPE)
  else()
    # The engine, the daemon and the library are tested as they are shipped.
    set(${result} -O3 PARENT_SCOPE)
  endif()
endfunction()

# A precompiled header serves only files with its own flags, so there is one for each level.
function(compile_at target level)
  set_target_properties(${target} PROPERTIES POSITION_INDEPENDENT_CODE OFF)
  target_compile_options(${target} PRIVATE "$<${host}:${level}>" "$<$<COMPILE_LANGUAGE:CXX>:-fPIC>"
    "$<$<COMPILE_LANGUAGE:CUDA>:-Xcompiler=-fPIC>")
  if(level STREQUAL -O1)
    # GCC 12 finds overruns in std::string that it would optimise away at a higher level.
    target_compile_options(${target} PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:-Wno-array-bounds>"
      "$<$<COMPILE_LANG_AND_ID:CXX,GNU>:-Wno-stringop-overflow>")
  endif()
  target_compile_definitions(${target} PRIVATE $<TARGET_PROPERTY:fmt::fmt,INTERFACE_COMPILE_DEFINITIONS>)
endfunction()

function(use_precompiled_header target level)
  set(owner precompiled${level})
  if(NOT TARGET ${owner})
    file(CONFIGURE OUTPUT empty.cpp CONTENT "")
    add_library(${owner} OBJECT EXCLUDE_FROM_ALL ${PROJECT_BINARY_DIR}/empty.cpp)
    target_precompile_headers(${owner} PRIVATE ${PROJECT_SOURCE_DIR}/cmake/precompiled.hpp)
    compile_at(${owner} ${level})
  endif()
  target_precompile_headers(${target} REUSE_FROM ${owner})
  compile_at(${target} ${level})
endfunction()

function(make_quick)
  targets_under(${PROJECT_SOURCE_DIR} targets)
  foreach(target IN LISTS targets)
    get_target_property(sources ${target} SOURCES)
    optimisation_of(${target} level)
    if(target MATCHES "^(_native|nanobind)")
      # nanobind sets flags that the precompiled headers lack.
      target_compile_options(${target} PRIVATE ${level})
    elseif(sources MATCHES "\\.cpp(;|$)")
      use_precompiled_header(${target} ${level})
    endif()
  endforeach()
endfunction()

cmake_language(DEFER DIRECTORY ${PROJECT_SOURCE_DIR} CALL make_quick)
