add_library(agentgpu_daemon STATIC
  board.cpp daemon.cpp endpoint.cpp engine_choice.cpp poller.cpp runner.cpp self_test.cpp server.cpp
  state_folder.cpp users.cpp)
target_link_libraries(agentgpu_daemon
  PUBLIC agentgpu_local Threads::Threads
  PRIVATE Boost::headers fmt::fmt uring::uring)

add_library(agentgpu_command STATIC command.cpp config.cpp flags.cpp)
target_link_libraries(agentgpu_command PUBLIC agentgpu_daemon PRIVATE CLI11::CLI11 fmt::fmt tomlplusplus::tomlplusplus)
target_compile_definitions(agentgpu_command PRIVATE AGENTGPU_VERSION="${PROJECT_VERSION}")

add_executable(agentgpud main.cpp)
target_link_libraries(agentgpud PRIVATE agentgpu_command agentgpu_gpu)
