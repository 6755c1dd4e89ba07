# What `cmake --install` puts under the prefix, and so what the .deb holds. A wheel has rules of its own.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(generated ${PROJECT_BINARY_DIR}/install)
set(data ${CMAKE_INSTALL_DATADIR}/agentgpu)

install(TARGETS agentgpud agentgpuctl)
install(DIRECTORY program/presets packaging/monitoring DESTINATION ${data})
install(DIRECTORY docs/ DESTINATION ${CMAKE_INSTALL_DOCDIR})
install(FILES NOTICE DESTINATION ${CMAKE_INSTALL_DOCDIR})

# The library, and the two ways to find it.
set_property(TARGET agentgpu
  PROPERTY INTERFACE_INCLUDE_DIRECTORIES $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/client/include>)
install(TARGETS agentgpu EXPORT agentgpu INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY client/include/ TYPE INCLUDE)

set(cmake_package ${CMAKE_INSTALL_LIBDIR}/cmake/agentgpu)
write_basic_package_version_file(${generated}/agentgpuConfigVersion.cmake COMPATIBILITY SameMajorVersion)
install(EXPORT agentgpu NAMESPACE agentgpu:: FILE agentgpuConfig.cmake DESTINATION ${cmake_package})
install(FILES ${generated}/agentgpuConfigVersion.cmake DESTINATION ${cmake_package})

# `--prefix` is known only while installing.
cmake_path(APPEND libdir "\${prefix}" ${CMAKE_INSTALL_LIBDIR})
cmake_path(APPEND includedir "\${prefix}" ${CMAKE_INSTALL_INCLUDEDIR})
install(CODE "
  cmake_path(ABSOLUTE_PATH CMAKE_INSTALL_PREFIX OUTPUT_VARIABLE prefix)
  set(libdir [[${libdir}]])
  set(includedir [[${includedir}]])
  set(version ${PROJECT_VERSION})
  configure_file([[${PROJECT_SOURCE_DIR}/packaging/agentgpu.pc.in]] [[${generated}/agentgpu.pc]] @ONLY)")
install(FILES ${generated}/agentgpu.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)

# The service. Its config goes beside the presets, since installing again must not overwrite the one in /etc.
install(FILES systemd/agentgpu.service systemd/agentgpu.socket DESTINATION lib/systemd/system)
install(DIRECTORY systemd/user DESTINATION lib/systemd)
install(FILES systemd/agentgpu.sysusers DESTINATION lib/sysusers.d RENAME agentgpu.conf)
install(FILES systemd/agentgpu.tmpfiles DESTINATION lib/tmpfiles.d RENAME agentgpu.conf)
install(FILES systemd/agentgpud.toml systemd/cluster.conf DESTINATION ${data})

# Man pages and completions come from the programs' own options, so they can't go stale.
install(CODE "
  execute_process(COMMAND_ERROR_IS_FATAL ANY WORKING_DIRECTORY [[${PROJECT_SOURCE_DIR}/packaging]]
    COMMAND python3 -B -m manuals [[${generated}/share]] [[$<TARGET_FILE:agentgpud>]] [[$<TARGET_FILE:agentgpuctl>]])")
install(DIRECTORY ${generated}/share/man/ TYPE MAN)
install(DIRECTORY ${generated}/share/bash-completion ${generated}/share/fish ${generated}/share/zsh TYPE DATA)
