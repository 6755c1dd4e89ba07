add_library(agentgpu_daemon STATIC
  board.cpp daemon.cpp endpoint.cpp engine_choice.cpp poller.cpp runner.cpp self_test.cpp server.cpp)
target_link_libraries(agentgpu_daemon
  PUBLIC agentgpu_local Threads::Threads
  PRIVATE Boost::headers fmt::fmt PkgConfig::uring)

add_executable(agentgpud main.cpp)
target_link_libraries(agentgpud PRIVATE agentgpu_daemon agentgpu_gpu CLI11::CLI11)
target_compile_definitions(agentgpud PRIVATE AGENTGPU_VERSION="${PROJECT_VERSION}")
