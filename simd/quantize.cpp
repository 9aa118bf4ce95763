// A block goes from its operands to its target through tiles that stay in the first-level cache.
#include "simd/quantize.h"

#include <algorithm>
#include <cstring>

#include "simd/block_codec.h"
#include "simd/float_mode.h"
#include "simd/kernels.h"

namespace ferrule::simd {
namespace {

constexpr std::size_t tile_bytes = block_values * sizeof(float);
constexpr float max_float16 = 65504;

class Transcoder {
 public:
  explicit Transcoder(const Transcoding& work) : work_(work) {
    if (work.reduction) {
      kernel_ = reduce_kernel(*work.reduction);
      scalars_ = {work.reduction->left_peers, work.reduction->right_peers};
    } else if (work.factor) {
      kernel_ = scale_kernel(DataType::float32);
      scalars_.factor.real = *work.factor;
    }
  }

  /// Kept out of line, so that no arithmetic moves across the change of mode.
  [[gnu::noinline]] void run(std::size_t total) {
    for (first_ = 0; first_ < total; first_ += block_values) {
      count_ = std::min(block_values, total - first_);
      const std::byte* values = load(work_.left, left_);
      if (kernel_ != nullptr) {
        kernel_(scalars_, left_, values, work_.reduction ? load(work_.right, right_) : values,
                tile_bytes);
        values = left_;
      }
      store(values);
    }
  }

 private:
  [[nodiscard]] std::size_t size(Form form, std::size_t count) const {
    return bytes_in_form(form, work_.type, work_.codec, count);
  }

  [[nodiscard]] bool is_float32(Form form) const {
    return form == Form::wide || (form == Form::native && work_.type == DataType::float32);
  }

  /// The block at `data` if it is whole, and otherwise a padded copy in `tile`.
  const std::byte* whole(const std::byte* data, Form form, std::byte* tile) const {
    if (count_ == block_values) return data;
    std::memset(tile, 0, tile_bytes);
    std::memcpy(tile, data, size(form, count_));
    return tile;
  }

  const std::byte* load(const Transcoding::Operand& operand, std::byte* tile) {
    const std::byte* data = operand.data + size(operand.form, first_);
    if (is_float32(operand.form)) return whole(data, operand.form, tile);
    if (operand.form == Form::wire) {
      decode_block(kernels_, work_.codec, tile, data);
    } else {
      const auto widen =
          work_.type == DataType::float16 ? kernels_.widen_float16 : kernels_.widen_bfloat16;
      widen(tile, whole(data, operand.form, spare_));
    }
    return tile;
  }

  void store(const std::byte* values) {
    std::byte* out = work_.out + size(work_.form, first_);
    if (work_.form == Form::wire) return encode(out, values);
    if (!is_float32(work_.form)) {
      const bool is_float16 = work_.type == DataType::float16;
      // Only a sum or a product can overflow. Anything else that does is the codec's error.
      const Op op = work_.reduction ? work_.reduction->op : Op::max;
      if (op == Op::avg || op == Op::min || op == Op::max) {
        kernels_.saturate(left_, values, is_float16 ? max_float16 : max_bfloat16);
        values = left_;
      }
      (is_float16 ? kernels_.narrow_float16 : kernels_.narrow_bfloat16)(spare_, values);
      values = spare_;
    }
    std::memmove(out, values, size(work_.form, count_));
  }

  void encode(std::byte* wire, const std::byte* values) {
    std::byte* residual = work_.residual ? work_.residual + size(Form::wide, first_) : nullptr;
    if (residual != nullptr) {
      kernels_.add_residual(left_, values, whole(residual, Form::wide, spare_),
                            work_.residual_unit);
      values = left_;
    }
    // Only a whole block is read where it lies, so this one is in the tile. Copies of its first
    // value leave its range as it is.
    for (std::size_t index = count_; index < block_values; ++index) {
      std::memcpy(left_ + index * sizeof(float), left_, sizeof(float));
    }
    if (work_.noise) kernels_.make_noise(noise_, *work_.noise + static_cast<std::uint32_t>(first_));
    encode_block(kernels_, work_.codec, wire, values, work_.noise ? noise_ : nullptr);
    if (residual == nullptr) return;
    decode_block(kernels_, work_.codec, right_, wire);
    kernels_.keep_residual(right_, values, right_, work_.residual_unit);
    std::memcpy(residual, right_, size(Form::wide, count_));
  }

  const Transcoding& work_;
  const BlockKernels& kernels_ = block_kernels();
  Kernel kernel_ = nullptr;
  Scalars scalars_;
  std::size_t first_ = 0;  // The values of the current block.
  std::size_t count_ = 0;
  alignas(block_bytes) std::byte left_[tile_bytes];
  alignas(block_bytes) std::byte right_[tile_bytes];
  alignas(block_bytes) std::byte spare_[tile_bytes];
  alignas(block_bytes) std::uint32_t noise_[block_values];
};

}  // namespace

void transcode(const Transcoding& work, std::size_t count) {
  const StandardFloatMode mode;
  Transcoder(work).run(count);
}

}  // namespace ferrule::simd
