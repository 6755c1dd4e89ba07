# Debian has no archives of libsystemd and prometheus-cpp.
if(AGENTGPU_STATIC)
  add_library(agentgpu_metrics STATIC metrics_absent.cpp)
else()
  add_library(agentgpu_metrics STATIC metrics.cpp metrics_collector.cpp)
  target_link_libraries(agentgpu_metrics PRIVATE agentgpu_shm fmt::fmt
    prometheus-cpp-pull::prometheus-cpp-pull prometheus-cpp-core::prometheus-cpp-core civetweb-cpp::civetweb-cpp)
  target_compile_definitions(agentgpu_metrics PRIVATE AGENTGPU_VERSION="${PROJECT_VERSION}")
endif()

add_library(agentgpu_daemon STATIC
  board.cpp daemon.cpp endpoint.cpp engine_choice.cpp pinning.cpp poller.cpp requests.cpp runner.cpp self_test.cpp server.cpp
  socket_link.cpp state_folder.cpp store_server.cpp users.cpp
  log.cpp programs_folder.cpp reloader.cpp supervision.cpp)
target_link_libraries(agentgpu_daemon
  PUBLIC agentgpu_local agentgpu_metrics agentgpu_store Threads::Threads
  PRIVATE Boost::headers fmt::fmt uring::uring)
if(AGENTGPU_STATIC)
  target_sources(agentgpu_daemon PRIVATE service_manager_absent.cpp)
else()
  target_sources(agentgpu_daemon PRIVATE service_manager.cpp)
  target_link_libraries(agentgpu_daemon PRIVATE systemd::systemd)
endif()

add_library(agentgpu_command STATIC address_space.cpp command.cpp config.cpp flags.cpp)
target_link_libraries(agentgpu_command PUBLIC agentgpu_daemon PRIVATE CLI11::CLI11 fmt::fmt tomlplusplus::tomlplusplus)
target_compile_definitions(agentgpu_command PRIVATE AGENTGPU_VERSION="${PROJECT_VERSION}")

add_executable(agentgpud main.cpp)
target_link_libraries(agentgpud PRIVATE agentgpu_command agentgpu_gpu)
