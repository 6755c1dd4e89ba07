add_library(test_judge STATIC rules/oracle_judge.cpp)
target_link_libraries(test_judge PUBLIC agentgpu_oracle agentgpu_channel fmt::fmt)

# The oracle's engines also have the routes of its sample programs compiled in.
foreach(number RANGE 1 10)
  list(APPEND samples ${CMAKE_CURRENT_BINARY_DIR}/sample_${number}.toml)
endforeach()
add_custom_command(OUTPUT ${samples} COMMAND write_samples ${samples} DEPENDS write_samples VERBATIM)
add_routes(sample_routes ${CMAKE_CURRENT_BINARY_DIR} ${samples})

# with_samples(NAME FILE) compiles the file again, with those routes. Its object takes the place of a library's.
function(with_samples name file)
  add_library(${name} OBJECT ${PROJECT_SOURCE_DIR}/${file})
  target_link_libraries(${name} PRIVATE sample_routes)
  set_target_properties(${name} PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
endfunction()
with_samples(oracle_signatures program/native/compiled_programs.cpp)
with_samples(oracle_cpu_engine device/cpu/cpu_backend.cpp)

add_library(oracle_cases OBJECT rules/oracle_harness.cpp rules/oracle_test.cpp rules/samples_test.cpp)
target_link_libraries(oracle_cases PUBLIC test_main agentgpu_local oracle_reader test_disk test_judge)
set(oracle_objects oracle_cases oracle_signatures oracle_cpu_engine test_teams)
if(AGENTGPU_SANITIZE STREQUAL thread)
  # Only there does test_teams lack those routes.
  with_samples(oracle_teams tests/support/backends.cpp)
  list(APPEND oracle_objects oracle_teams)
endif()

add_executable(oracle_test)
target_link_libraries(oracle_test PRIVATE ${oracle_objects} test_real_gpu)

add_test(NAME oracle_samples COMMAND oracle_test "--source-file=*samples_test*")
add_test(NAME oracle_cpu COMMAND oracle_test "--test-case=*CPU team*")
add_test(NAME oracle_shuffled COMMAND oracle_test "--test-case=*random order*")
add_test(NAME oracle_branches COMMAND oracle_test "--test-case=*branches on the host*")
add_test(NAME oracle_gpu COMMAND oracle_test "--test-case=*on a GPU*")
set_tests_properties(oracle_gpu PROPERTIES SKIP_RETURN_CODE 77)
if(AGENTGPU_SANITIZE)
  # The plain build makes the million steps.
  set_tests_properties(oracle_cpu oracle_shuffled oracle_branches PROPERTIES ENVIRONMENT AGENTGPU_STEPS=60000)
endif()

agentgpu_test(scheduler_test
  SOURCES round/admission_test.cpp round/direct_steps_test.cpp cohorts/cohorts_test.cpp host/handshake_test.cpp queues/queues_test.cpp host/restart_test.cpp
    sessions/sessions_test.cpp host/shards_test.cpp round/namespaces_test.cpp presets_test.cpp observe/queries_test.cpp rules/versions_test.cpp
    host/changes_test.cpp host/spin_policy_test.cpp rules/compiled_test.cpp sessions/settings_test.cpp
    sharing/extremes_test.cpp sharing/presets_test.cpp sharing/sharing_test.cpp
    observe/orphans_test.cpp
  LIBRARIES test_teams test_gpu test_disk
  LABELS threaded)
# It is the longest, so it starts first.
set_tests_properties(scheduler_test PROPERTIES COST 500)
# Left out are those that count on one ring's room, one table's, or one line of workers.
set(with_any_shards "--source-file=*queues_test*,*restart_test*,*changes_test*,*versions_test*"
  "--test-case-exclude=*ring is full*,*was evicted*,*go round the workers")
with_shards(scheduler 2 threaded scheduler_test ${with_any_shards})

if(NOT AGENTGPU_HAS_CUDA)
  return()
endif()

with_samples(oracle_kernel device/cuda/kernel.cu)
target_compile_definitions(oracle_kernel PRIVATE AGENTGPU_ASSERTIONS)
link_with_emulator(oracle_kernel)
emulated_program(oracle_test LIBRARIES ${oracle_objects} oracle_kernel test_gpu)
# Some seeds have one shard, and others several.
set(on_the_kernel emulated_oracle_test "--test-case=*on a GPU*")
kernel_test(kernel_oracle COMMAND ${on_the_kernel} ENVIRONMENT AGENTGPU_STEPS=200000)
foreach(architecture IN LISTS AGENTGPU_EMULATED_ARCHITECTURES)
  kernel_test(kernel_oracle_sm_${architecture} COMMAND ${on_the_kernel}
    ENVIRONMENT AGENTGPU_STEPS=50000 AGENTGPU_EMULATOR_PTX=${PROJECT_BINARY_DIR}/emulated/sm_${architecture}.ptx)
endforeach()

kernel_test(kernel_scheduler COMMAND scheduler_test ENVIRONMENT AGENTGPU_TEST_KERNEL=1)
kernel_test(kernel_scheduler_shards COMMAND scheduler_test ${with_any_shards}
  ENVIRONMENT AGENTGPU_TEST_KERNEL=1 AGENTGPU_TEST_SHARDS=2)
kernel_test(kernel_scheduler_shipped COMMAND scheduler_test
  ENVIRONMENT AGENTGPU_TEST_KERNEL=1 AGENTGPU_EMULATOR_PTX=${PROJECT_BINARY_DIR}/emulated/sm_90.ptx)
set_tests_properties(kernel_oracle kernel_scheduler kernel_scheduler_shipped PROPERTIES COST 500)

emulated_program(cuda_team_test SOURCES cuda/cuda_team_test.cu LIBRARIES test_main)
kernel_test(kernel_team COMMAND emulated_cuda_team_test)
