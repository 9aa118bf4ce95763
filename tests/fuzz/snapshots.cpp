// Bytes into the parsers of manifests, patches and editions.
#include "collectives/publishing/server.h"
#include "engine/base/diagnostics.h"
#include "simd/patch.h"
#include "tests/fuzz/damage.h"

namespace ferrule::fuzz {
namespace {

using namespace publishing;

void try_manifest(Input& input) {
  std::vector<Field> fields(input.below(4));
  for (Field& field : fields) {
    field = {std::string(input.below(3), 'a'), input.below(40),
             input.flag() ? DataType::float64 : DataType::uint8};
  }
  const LayoutPtr layout = Layout::create(fields, std::size_t{8} << input.below(6)).value();
  const Manifest sound = Manifest::create(layout, std::vector<Hash>(layout->chunks.size()));
  const std::vector<std::byte> bytes = damaged(input, sound.encoded->bytes());
  const Result<Manifest> manifest = Manifest::decode(copy_of(bytes), root_of(bytes));
  if (std::ranges::equal(bytes, sound.encoded->bytes())) {
    FERRULE_ASSERT(manifest && *manifest->layout == *layout);
  }
  if (!manifest) return;
  const Layout& found = *manifest->layout;
  FERRULE_ASSERT(manifest->hashes.size() == found.chunks.size());
  std::vector<std::uint64_t> counts(found.fields.size());
  for (std::size_t index = 0; index < found.chunks.size(); ++index) {
    const auto& [field, offset, size] = found.chunks[index];
    FERRULE_ASSERT(offset == counts.at(field) * found.width_of(index) && size <= usual_chunk_bytes);
    counts[field] += size / found.width_of(index);
  }
  FERRULE_ASSERT(std::ranges::equal(counts, found.fields, {}, {}, &Field::count));
  // What fits is written into the subscriber's tensors without another look at its size.
  if (!check_fit({&manifest->layout, 1}, *layout)) return;
  std::map<std::string, std::size_t> surplus;
  for (const Field& field : found.fields) surplus[field.name] += field.bytes();
  for (const Field& field : fields) surplus[field.name] -= field.bytes();
  for (const auto& [name, size] : surplus) FERRULE_ASSERT(size == 0);
}

void change_values(Input& input, std::vector<std::byte>& values) {
  for (std::size_t left = input.below(4); left > 0; --left) {
    const std::size_t at = input.below(values.size());
    values[at] = static_cast<std::byte>(input.raw(1));
  }
}

void try_patch(Input& input) {
  const std::size_t width = std::size_t{1} << input.below(4);
  std::vector<std::byte> base(width * (1 + input.below(256)));
  std::vector<std::byte> target = base;
  change_values(input, target);
  std::vector<std::byte> patch(input.below(48));
  const std::optional<std::size_t> size = simd::make_patch(base, target, width, patch);
  patch.resize(size.value_or(0));
  if (size) FERRULE_ASSERT(simd::apply_patch(base, width, patch) && base == target);
  std::ignore = simd::apply_patch(base, width, damaged(input, patch));
}

void try_history(Input& input) {
  const std::size_t width = std::size_t{1} << input.below(4);
  std::vector<std::byte> values(8 * (1 + input.below(128)));
  const BlockPtr base = Block::after(nullptr, values, width);
  BlockPtr last = base;
  for (std::size_t left = input.below(max_history + 3); left > 0; --left) {
    change_values(input, values);
    last = Block::after(last, values, width);
  }
  const Bytes patches = last->patches_from(base->hash);
  if (!patches) return;
  const BlockPtr sound = Block::patched(*base, patches->bytes());
  FERRULE_ASSERT(sound && sound->hash == last->hash);
  const BlockPtr block = Block::patched(*base, damaged(input, patches->bytes()));
  if (!block) return;
  FERRULE_ASSERT(block->bytes->size() == values.size() && block->history.size() <= max_history);
  // Its history is passed on to others.
  if (const Bytes again = block->patches_from(base->hash)) Block::patched(*base, again->bytes());
}

void try_edition(Input& input) {
  const Edition sound{input.number(), input.number(), std::vector<Root>(input.below(300), 1)};
  const std::vector<std::byte> bytes = damaged(input, encode_edition(sound)->bytes());
  const std::optional<Edition> edition = decode_edition(bytes);
  if (!edition) return;
  FERRULE_ASSERT(edition->is_valid() &&
                 std::ranges::equal(encode_edition(*edition)->bytes(), bytes));
}

}  // namespace
}  // namespace ferrule::fuzz

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  using namespace ferrule::fuzz;
  Input input(data, size);
  constexpr std::array targets{try_manifest, try_patch, try_history, try_edition};
  targets.at(input.below(targets.size()))(input);
  return 0;
}
