# `cmake --install` and `cpack`.
include(GNUInstallDirs)
include(CMakePackageConfigHelpers)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/ferrule)
install(TARGETS ferrule ferrule_shared EXPORT ferrule-targets
  INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(TARGETS ferrule_command)
# No loader searches this folder, and `ferrule nccl-path` finds it from the command's own.
install(TARGETS ferrule_nccl LIBRARY DESTINATION lib/ferrule NAMELINK_SKIP)
if(FERRULE_BUILD_BENCH)
  install(TARGETS ferrule-bench)
endif()
install(DIRECTORY include/ferrule TYPE INCLUDE)
install(DIRECTORY docs deploy TYPE DOC)
install(FILES LICENSE README.md TYPE DOC)
install(FILES deploy/ferrule-master.service DESTINATION lib/systemd/system)

install(EXPORT ferrule-targets NAMESPACE ferrule:: DESTINATION ${package_folder})
configure_file(cmake/ferrule-config.cmake.in ferrule-config.cmake @ONLY)
write_basic_package_version_file(ferrule-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/ferrule-config.cmake
  ${PROJECT_BINARY_DIR}/ferrule-config-version.cmake DESTINATION ${package_folder})

# The prefix is relative to the file, so that an unpacked archive works wherever it lies.
file(RELATIVE_PATH way_to_prefix ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig ${CMAKE_INSTALL_PREFIX})
foreach(name ferrule ferrule-c)
  configure_file(cmake/${name}.pc.in ${name}.pc @ONLY)
  install(FILES ${PROJECT_BINARY_DIR}/${name}.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
endforeach()

set(CPACK_GENERATOR DEB RPM TXZ)
set(CPACK_PACKAGE_CONTACT "The Ferrule project")
set(CPACK_PACKAGE_DESCRIPTION "${PROJECT_DESCRIPTION}")
set(CPACK_PACKAGE_FILE_NAME ferrule-${PROJECT_VERSION}-${CMAKE_SYSTEM_PROCESSOR})
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION libdevel)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
# mimalloc is loaded at run time, where no tool sees it.
set(CPACK_DEBIAN_PACKAGE_DEPENDS "libmimalloc2.0 | libmimalloc3")
set(CPACK_DEBIAN_PACKAGE_RECOMMENDS
  "libexpected-dev, libfmt-dev, libhwy-dev, libssl-dev, liburing-dev, libxxhash-dev, pkg-config")
set(CPACK_RPM_FILE_NAME RPM-DEFAULT)
set(CPACK_RPM_PACKAGE_LICENSE MIT)
set(CPACK_RPM_PACKAGE_REQUIRES mimalloc)
# Otherwise a package that needs NCCL could be given this one in its place.
set(CPACK_RPM_SPEC_MORE_DEFINE "%global __provides_exclude ^libnccl")
set(CPACK_RPM_EXCLUDE_FROM_AUTO_FILELIST_ADDITION /usr/lib/systemd /usr/lib/systemd/system
  /usr/${CMAKE_INSTALL_LIBDIR}/cmake /usr/${CMAKE_INSTALL_LIBDIR}/pkgconfig)
include(CPack)
