add_library(daemon_fixture STATIC support/agents.cpp support/fixture.cpp support/postgres.cpp support/process.cpp)
target_link_libraries(daemon_fixture PUBLIC test_main agentgpu agentgpu_connection Threads::Threads)
target_compile_definitions(daemon_fixture PRIVATE AGENTGPUD="$<TARGET_FILE:agentgpud>")
if(AGENTGPU_SANITIZE)
  target_compile_definitions(daemon_fixture PUBLIC AGENTGPU_SANITIZED)
endif()
add_dependencies(daemon_fixture agentgpud)

# add_suites(PROGRAM LABEL SUITE...) gives each of these doctest suites a ctest entry, so that it can
# overlap with others or be skipped. The entry PROGRAM runs the tests that are in none.
function(add_suites program label)
  set(suites ${ARGN})
  list(JOIN suites , excluded)
  add_test(NAME ${program} COMMAND ${program} --test-suite-exclude=${excluded})
  foreach(suite IN LISTS suites)
    add_test(NAME ${suite} COMMAND ${program} --test-suite=${suite})
  endforeach()
  set_tests_properties(${program} ${suites} PROPERTIES
    LABELS "${label}" TIMEOUT 600 SKIP_RETURN_CODE 77 FAIL_REGULAR_EXPRESSION "test cases: +0 ")
endfunction()

add_executable(daemon_test
  clients_test.cpp cluster_test.cpp departures_test.cpp examples_test.cpp isolation_test.cpp kills_test.cpp
  life_cycle_test.cpp relay_test.cpp shards_test.cpp socket_test.cpp state_folder_test.cpp store_test.cpp)
target_link_libraries(daemon_test PRIVATE daemon_fixture agentgpu_channel agentgpu_daemon agentgpu_journal agentgpu_program)
target_compile_definitions(daemon_test PRIVATE
  ONE_AGENT="$<TARGET_FILE:one_agent>" MANY_AGENTS="$<TARGET_FILE:many_agents>")
add_dependencies(daemon_test one_agent many_agents)
add_suites(daemon_test processes
  churn cluster full_disk idle kills pid_namespaces rubbish scribbles stalled_client start_up store timers users)
# It sleeps the longest, so it starts first.
set_tests_properties(idle PROPERTIES COST 1000)

with_shards(daemon 3 processes daemon_test "--test-case-exclude=a table that is too small*,200 kills*"
  "--test-suite-exclude=churn,cluster,idle,pid_namespaces,rubbish,stalled_client,start_up,store,timers,users")
start_early(daemon_test daemon_shards)

if(NOT AGENTGPU_HAS_CUDA)
  return()
endif()

add_executable(failing_gpu_daemon failing_gpu_daemon.cpp)
target_link_libraries(failing_gpu_daemon PRIVATE agentgpu_command emulated_gpu)

add_executable(cuda_host_test cuda_backend_test.cpp cuda_daemon_test.cpp engine_choice_test.cpp)
target_link_libraries(cuda_host_test PRIVATE daemon_fixture agentgpu_channel agentgpu_daemon test_gpu)
target_compile_definitions(cuda_host_test PRIVATE FAILING_GPU_DAEMON="$<TARGET_FILE:failing_gpu_daemon>")
add_dependencies(cuda_host_test failing_gpu_daemon)
add_suites(cuda_host_test "kernel;threaded" gpu_failures)
with_shards(cuda_host 2 "kernel;threaded" cuda_host_test
  "--test-case=one launch*,a parked kernel*,without a state folder a fault*,under load*")
start_early(cuda_host_test gpu_failures cuda_host_shards)
