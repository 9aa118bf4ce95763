#pragma once

#include <cstddef>
#include <utility>
#include <vector>

namespace ferrule {

/// A queue that, unlike std::deque, stops allocating once it has reached its working size.
/// `push` invalidates references.
template <class T>
class Fifo {
 public:
  [[nodiscard]] bool empty() const { return size_ == 0; }
  [[nodiscard]] std::size_t size() const { return size_; }
  T& operator[](std::size_t index) { return items_[(head_ + index) & (items_.size() - 1)]; }
  const T& operator[](std::size_t index) const {
    return items_[(head_ + index) & (items_.size() - 1)];
  }
  T& front() { return (*this)[0]; }

  /// So that it can hold that many without allocating.
  void reserve(std::size_t size) {
    while (items_.size() < size) grow();
  }

  void push(T item) {
    if (size_ == items_.size()) grow();
    (*this)[size_++] = std::move(item);
  }

  T pop() {
    T item = std::move(front());
    ++head_;
    --size_;
    return item;
  }

 private:
  void grow() {
    std::vector<T> larger(items_.empty() ? 8 : 2 * items_.size());
    for (std::size_t index = 0; index < size_; ++index) larger[index] = std::move((*this)[index]);
    items_ = std::move(larger);
    head_ = 0;
  }

  std::vector<T> items_;
  std::size_t head_ = 0;
  std::size_t size_ = 0;
};

}  // namespace ferrule
