# nanobind is a Python package, so the interpreter knows where it is.
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
if(NOT nanobind_ROOT)
  message(FATAL_ERROR "nanobind is missing. Run:\n  ${Python_EXECUTABLE} -m pip install nanobind\n")
endif()
find_package(nanobind CONFIG REQUIRED)

add_subdirectory(native)
target_link_options(_native PRIVATE LINKER:--exclude-libs,ALL)

# nanobind's own sources are compiled here, but are not held to our warnings.
get_directory_property(nanobind_library DIRECTORY native BUILDSYSTEM_TARGETS)
list(FILTER nanobind_library INCLUDE REGEX ^nanobind)
target_compile_options(${nanobind_library} PRIVATE -w)

if(SKBUILD)
  include(${PROJECT_SOURCE_DIR}/cmake/wheel.cmake)
endif()
