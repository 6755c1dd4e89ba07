nanobind_add_module(_native NB_SUPPRESS_WARNINGS NOMINSIZE NB_DOMAIN agentgpu
  arguments.cpp batch.cpp connection.cpp connection_batches.cpp decision.cpp keys.cpp link.cpp module.cpp
  outbox.cpp store.cpp)
target_link_libraries(_native PRIVATE agentgpu_static)
