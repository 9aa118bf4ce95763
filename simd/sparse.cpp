// A chunk is decoded into a tile or encoded from one, and the dense transcoder does the rest.
#include "simd/sparse.h"

#include <cstring>

#include "simd/float_mode.h"
#include "simd/kernels.h"
#include "simd/sparse_codec.h"
#include "simd/sparse_kernels.h"

namespace ferrule::simd {
namespace {

class SparseTranscoder {
 public:
  SparseTranscoder(const Transcoding& work, Sparsity sparsity) : work_(work), sparsity_(sparsity) {}

  /// Kept out of line, so that no arithmetic moves across the change of mode.
  [[gnu::noinline]] void run(std::size_t total) {
    for (first_ = 0; first_ < total; first_ += chunk_values) {
      count_ = std::min(chunk_values, total - first_);
      std::byte* const out = work_.out + offset_in(work_.form);
      if (adds_in_place()) {
        add_chunk(sparsity_, out, work_.right.data + offset_in(Form::wire), count_);
        continue;
      }
      Transcoding dense = work_;
      dense.left = load(work_.left, left_);
      if (work_.reduction) dense.right = load(work_.right, right_);
      if (work_.form == Form::wire) {
        encode(out, dense);
      } else {
        dense.out = out;
        transcode(dense, count_);
      }
    }
  }

 private:
  struct alignas(block_bytes) Tile {
    float values[chunk_values];

    std::byte* bytes() { return reinterpret_cast<std::byte*>(values); }
  };

  /// Then a peer's message costs as much as it has values, and not as much as the buffer has.
  [[nodiscard]] bool adds_in_place() const {
    return work_.reduction && !work_.reduction->last && work_.right.form == Form::wire &&
           work_.form == Form::wide && work_.out == work_.left.data;
  }

  [[nodiscard]] std::size_t offset_in(Form form) const {
    return form == Form::wire ? sparsity_.bytes_of(first_)
                              : bytes_in_form(form, work_.type, Codec::none, first_);
  }

  Transcoding::Operand load(const Transcoding::Operand& operand, Tile& tile) const {
    const std::byte* data = operand.data + offset_in(operand.form);
    if (operand.form != Form::wire) return {data, operand.form};
    tile = {};
    add_chunk(sparsity_, tile.bytes(), data, count_);
    return {tile.bytes(), Form::wide};
  }

  void encode(std::byte* wire, Transcoding dense) {
    const bool is_whole = count_ == chunk_values;
    const bool is_float32 = dense.left.form == Form::wide || dense.type == DataType::float32;
    std::byte* const residual = work_.residual ? work_.residual + offset_in(Form::wide) : nullptr;
    const std::byte* values = dense.left.data;
    if (!is_whole || !is_float32 || dense.reduction || dense.factor || residual == nullptr) {
      if (!is_whole) left_ = right_ = {};
      values = dense.out = left_.bytes();
      dense.form = Form::wide;
      transcode(dense, count_);
    }
    const std::size_t bytes = count_ * sizeof(float);
    if (residual != nullptr) {
      if (!is_whole) std::memcpy(right_.values, residual, bytes);
      sparse_kernels().add(left_.values, values, is_whole ? residual : right_.bytes());
    }
    encode_chunk(sparsity_, wire, left_.values, count_);
    if (residual != nullptr) std::memcpy(residual, left_.values, bytes);
  }

  const Transcoding& work_;
  Sparsity sparsity_;
  std::size_t first_ = 0;  // The values of the current chunk.
  std::size_t count_ = 0;
  Tile left_;
  Tile right_;
};

}  // namespace

void transcode(const Transcoding& work, Sparsity sparsity, std::size_t count) {
  const StandardFloatMode mode;
  SparseTranscoder(work, sparsity).run(count);
}

}  // namespace ferrule::simd
