#include "collectives/state/tensors.h"

#include <algorithm>

#include "collectives/calls/request.h"
#include "engine/base/diagnostics.h"

namespace ferrule {
namespace {

constexpr std::size_t max_tensor_name_bytes = 1024;

Result<void> check_tensor(const Tensor& tensor) {
  const std::string shown = printable(tensor.name.substr(0, max_tensor_name_bytes));
  if (tensor.name.empty() || shown != tensor.name) {
    return invalid("the tensor name \"{}\" must have 1 to {} bytes and no control character", shown,
                   max_tensor_name_bytes);
  }
  return check_borrow(as_borrow(tensor.data), fmt::format("tensor \"{}\"", shown));
}

Result<void> check_disjoint(const std::vector<Tensor>& list) {
  std::vector<const Tensor*> by_address;
  for (const Tensor& tensor : list) {
    if (tensor.data.count > 0) by_address.push_back(&tensor);
  }
  std::sort(by_address.begin(), by_address.end(), [](const Tensor* one, const Tensor* other) {
    return std::less<>()(one->data.data, other->data.data);
  });
  const auto clash = std::adjacent_find(
      by_address.begin(), by_address.end(), [](const Tensor* one, const Tensor* other) {
        return overlap(bytes_of(one->data), bytes_of(other->data));
      });
  if (clash == by_address.end()) return {};
  return invalid("the tensors \"{}\" and \"{}\" share memory", clash[0]->name, clash[1]->name);
}

/// Takes the text up to `end` off the front of `text`.
std::string_view take_until(std::string_view& text, char end) {
  const std::string_view front = text.substr(0, text.find(end));
  text.remove_prefix(std::min(text.size(), front.size() + 1));
  return front;
}

}  // namespace

Result<std::unique_ptr<Tensors>> Tensors::create(std::vector<Tensor> list,
                                                 std::size_t chunk_bytes) {
  for (const Tensor& tensor : list) {
    if (auto valid = check_tensor(tensor); !valid) return valid.error();
  }
  std::sort(list.begin(), list.end(),
            [](const Tensor& one, const Tensor& other) { return one.name < other.name; });
  const auto twin = std::adjacent_find(
      list.begin(), list.end(),
      [](const Tensor& one, const Tensor& other) { return one.name == other.name; });
  if (twin != list.end()) return invalid("two tensors are named \"{}\"", twin->name);
  if (auto disjoint = check_disjoint(list); !disjoint) return disjoint.error();

  auto tensors = std::make_unique<Tensors>();
  tensors->chunk_bytes = chunk_bytes;
  for (const Tensor& tensor : list) {
    tensors->layout +=
        fmt::format("{}\t{} x {}{}\n", tensor.name, tensor.data.count, name_of(tensor.data.type),
                    tensor.may_differ ? " that may differ" : "");
  }
  if (tensors->layout.size() > max_layout_bytes) {
    return invalid("the tensors' names and sizes take more than {} MiB", max_layout_bytes / mib);
  }
  tensors->layout_digest = simd::hash_of(std::as_bytes(std::span(tensors->layout))).low;
  for (const bool may_differ : {false, true}) {
    tensors->shared_chunks = tensors->chunks.size();
    for (std::size_t index = 0; index < list.size(); ++index) {
      if (list[index].may_differ != may_differ) continue;
      for (auto rest = bytes_of(list[index].data); !rest.empty();) {
        tensors->chunks.push_back({rest.first(std::min(rest.size(), chunk_bytes)), index,
                                   list[index].data.memory == MemoryKind::device});
        rest = rest.subspan(tensors->chunks.back().bytes.size());
      }
    }
  }
  tensors->list = std::move(list);
  return tensors;
}

std::string describe_difference(std::string_view layout, std::string_view owner,
                                std::string_view other_layout, std::string_view other_owner) {
  std::string_view line;
  std::string_view other_line;
  while (line == other_line && !(layout.empty() && other_layout.empty())) {
    line = take_until(layout, '\n');
    other_line = take_until(other_layout, '\n');
  }
  std::string_view name = take_until(line, '\t');
  std::string_view other_name = take_until(other_line, '\t');
  if (name == other_name) {
    return printable(fmt::format("the tensor \"{}\" is {} on {}, and {} on {}", name, line, owner,
                                 other_line, other_owner));
  }
  if (name.empty() || (!other_name.empty() && other_name < name)) {
    std::swap(name, other_name);
    std::swap(owner, other_owner);
  }
  return printable(fmt::format("{} has a tensor \"{}\", and {} has not", owner, name, other_owner));
}

Result<SharedState> SharedState::create(std::vector<Tensor> tensors, std::uint64_t revision) try {
  auto made = Tensors::create(std::move(tensors));
  if (!made) return made.error();
  (*made)->revision = revision;
  return SharedState(std::move(*made));
} catch (const std::bad_alloc&) {
  return out_of_memory(ErrorCode::system);
}

SharedState::SharedState(std::unique_ptr<Tensors> tensors) : tensors_(std::move(tensors)) {}
SharedState::SharedState(SharedState&& other) noexcept = default;
SharedState& SharedState::operator=(SharedState&& other) noexcept = default;
SharedState::~SharedState() = default;

std::uint64_t SharedState::revision() const { return tensors_->revision; }
void SharedState::set_revision(std::uint64_t revision) { tensors_->revision = revision; }
bool SharedState::valid() const { return tensors_->valid; }

}  // namespace ferrule
