find_package(Threads REQUIRED)
find_package(PkgConfig REQUIRED)
find_package(hwy 1.0.3 REQUIRED)
find_package(fmt 9 REQUIRED)
find_package(tl-expected REQUIRED)
find_package(CLI11 2.1 REQUIRED)
find_package(nlohmann_json 3.11 REQUIRED)
pkg_check_modules(liburing REQUIRED IMPORTED_TARGET liburing>=2.3)
find_path(PROTOZERO_INCLUDE_DIR protozero/pbf_reader.hpp REQUIRED)
pkg_check_modules(xxhash REQUIRED IMPORTED_TARGET libxxhash>=0.8)

# The wheel links another OpenSSL statically: a shared one would bind in part to the system's, in a
# process that has loaded that globally. The headers stay the system's, since all of OpenSSL 3 has
# one ABI, and so ccache has the library's objects.
if(FERRULE_STATIC_OPENSSL)
  set(OPENSSL_SSL_LIBRARY ${FERRULE_STATIC_OPENSSL}/libssl.a)
  set(OPENSSL_CRYPTO_LIBRARY ${FERRULE_STATIC_OPENSSL}/libcrypto.a)
endif()
find_package(OpenSSL 3.0 REQUIRED)

# Loaded privately at run time and never linked: see engine/base/memory.cpp.
find_package(mimalloc REQUIRED)
