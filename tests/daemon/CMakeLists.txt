add_library(daemon_fixture STATIC fixture.cpp)
target_link_libraries(daemon_fixture PUBLIC test_main agentgpu agentgpu_shm Threads::Threads)
target_compile_definitions(daemon_fixture PRIVATE AGENTGPUD="$<TARGET_FILE:agentgpud>")
add_dependencies(daemon_fixture agentgpud)

agentgpu_test(daemon_test
  SOURCES clients_test.cpp examples_test.cpp life_cycle_test.cpp socket_test.cpp
  LIBRARIES daemon_fixture agentgpu_connection agentgpu_program
  LABELS threaded)
target_compile_definitions(daemon_test PRIVATE
  ONE_AGENT="$<TARGET_FILE:one_agent>" MANY_AGENTS="$<TARGET_FILE:many_agents>")
add_dependencies(daemon_test one_agent many_agents)
agentgpu_test(cuda_host_test
  SOURCES cuda_host_test.cpp
  LIBRARIES daemon_fixture agentgpu_daemon test_teams
  LABELS threaded)
