# Those that need a database are in ../daemon/cluster_test.cpp.
agentgpu_test(cluster_test SOURCES database_test.cpp peers_test.cpp LIBRARIES agentgpu_cluster)
