include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/splitcore)
install(TARGETS splitcore EXPORT splitcore-targets INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY include/splitcore TYPE INCLUDE)
install(EXPORT splitcore-targets NAMESPACE splitcore:: DESTINATION ${package_dir})
# Every release keeps the programs of earlier ones working.
write_basic_package_version_file(splitcore-config-version.cmake COMPATIBILITY AnyNewerVersion)
configure_file(cmake/splitcore-config.cmake.in splitcore-config.cmake @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/splitcore-config.cmake
              ${PROJECT_BINARY_DIR}/splitcore-config-version.cmake DESTINATION ${package_dir})
