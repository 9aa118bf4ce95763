// Memory in a memfd, which another process of this host can map.
#pragma once

#include <ferrule/result.h>

#include <cstddef>
#include <optional>
#include <span>

#include "engine/base/descriptor.h"

namespace ferrule {

/// Owns the mapping of a whole memfd.
class SharedMapping {
 public:
  /// Zeros. The size is sealed, since a reader of a file that shrinks would get SIGBUS.
  static Result<Descriptor> make_file(std::size_t bytes);
  /// Refuses a file without that seal. `protection` is that of mmap(2).
  static Result<SharedMapping> map(const Descriptor& file, int protection);

  SharedMapping() = default;
  SharedMapping(SharedMapping&& other) noexcept
      : bytes_(std::exchange(other.bytes_, {})), file_id_(other.file_id_) {}
  SharedMapping& operator=(SharedMapping&& other) noexcept {
    std::swap(bytes_, other.bytes_);
    std::swap(file_id_, other.file_id_);
    return *this;
  }
  ~SharedMapping();

  [[nodiscard]] std::span<std::byte> bytes() const { return bytes_; }
  /// The same in every process that maps the file.
  [[nodiscard]] std::uint64_t file_id() const { return file_id_; }

 private:
  std::span<std::byte> bytes_;
  std::uint64_t file_id_ = 0;
};

/// Where some bytes lie in a shared buffer of this process.
struct SharedPlace {
  int descriptor;  ///< It stays open for as long as the buffer lives.
  std::uint64_t file_id;
  std::uint64_t offset;
};

// The process's shared buffers. Any thread may call these.

/// `bytes` is not 0.
Result<void*> allocate_shared(std::size_t bytes);
/// False if `allocate_shared` did not make it.
bool free_shared(void* data) noexcept;
std::optional<SharedPlace> find_shared(std::span<const std::byte> bytes);

}  // namespace ferrule
