# What `cmake --install` gives a C++ project: the headers, the libraries and find_package(hotops).
include(GNUInstallDirs)
include(CMakePackageConfigHelpers)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/hotops)

install(DIRECTORY include/hotops TYPE INCLUDE)
install(TARGETS hotops EXPORT hotops INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(EXPORT hotops FILE hotopsTargets.cmake NAMESPACE hotops:: DESTINATION ${package_folder})
# Nothing links to it: the core looks for it in its own folder.
if(TARGET hotops_cuda)
  install(TARGETS hotops_cuda)
endif()

configure_file(cmake/hotopsConfig.cmake.in hotopsConfig.cmake @ONLY)
write_basic_package_version_file(hotopsConfigVersion.cmake COMPATIBILITY SameMinorVersion)
install(FILES ${PROJECT_BINARY_DIR}/hotopsConfig.cmake ${PROJECT_BINARY_DIR}/hotopsConfigVersion.cmake
        DESTINATION ${package_folder})
