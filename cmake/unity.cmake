# Compiles a target's files as one, so that their headers are parsed, and their templates compiled, only once.
# Every build does so, and clang-tidy reads the same units, so an include that one file owes to another breaks none.

# A private name in each of these clashes with one in another file of its target.
set(compiled_alone
  ctl/jsonl/reader.cpp ctl/monitor/terminal.cpp python/native/decision.cpp
  tests/journal/folder_test.cpp tests/program/limit_test.cpp tests/device/round/admission_test.cpp)
# With this one in sight, clang-tidy objects that a test's daemon may throw as it is destroyed.
list(APPEND compiled_alone tests/daemon/support/process.cpp)
# GCC objects to a member of a private type unless its file is the main one.
list(APPEND compiled_alone daemon/monitoring/metrics_collector.cpp)
# The oracle's test links its own build of this one.
list(APPEND compiled_alone program/native/compiled_programs.cpp)
list(TRANSFORM compiled_alone PREPEND ${PROJECT_SOURCE_DIR}/)

function(targets_under folder result)
  get_directory_property(targets DIRECTORY ${folder} BUILDSYSTEM_TARGETS)
  get_directory_property(children DIRECTORY ${folder} SUBDIRECTORIES)
  foreach(child IN LISTS children)
    targets_under(${child} more)
    list(APPEND targets ${more})
  endforeach()
  set(${result} ${targets} PARENT_SCOPE)
endfunction()

function(unite_sources)
  targets_under(${PROJECT_SOURCE_DIR} targets)
  # The engine's speed depends on what is inlined, which the rest of a unit would change.
  list(REMOVE_ITEM targets agentgpu_device)
  foreach(target IN LISTS targets)
    get_target_property(sources ${target} SOURCES)
    if(sources MATCHES "\\.cpp;.*\\.cpp")
      set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
      set_source_files_properties(${compiled_alone} TARGET_DIRECTORY ${target}
        PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
    endif()
  endforeach()
endfunction()

cmake_language(DEFER DIRECTORY ${PROJECT_SOURCE_DIR} CALL unite_sources)
