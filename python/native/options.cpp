#include "python/native/options.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "collectives/calls/request.h"

namespace ferrule::python {
namespace {

using std::chrono::milliseconds;

template <class T>
void assign(T& field, nb::handle value) {
  if constexpr (std::is_enum_v<T>) {
    field = T{nb::cast<std::uint8_t>(value)};
  } else if constexpr (std::is_assignable_v<T&, milliseconds>) {
    field = milliseconds(nb::cast<std::int64_t>(value));
  } else if constexpr (std::is_pointer_v<T>) {
    field = static_cast<T>(PyLong_AsVoidPtr(value.ptr()));
  } else if constexpr (std::is_same_v<T, SyncProgress>) {
    // The options' dictionary keeps the callable alive, so copies of this need no GIL.
    field = [value](std::uint64_t done_bytes, std::uint64_t total_bytes) {
      run_locked([&] { value(done_bytes, total_bytes); });
    };
  } else if constexpr (std::is_same_v<T, BorrowMut>) {
    field = to_borrow(value);
  } else if constexpr (std::is_same_v<T, Borrow>) {
    field = as_borrow(to_borrow(value));
  } else {
    field = nb::cast<T>(value);
  }
}

/// `fields(options, field)` calls `field(name, member)` for each option.
template <class Options, class Fields>
Options read(const nb::dict& given, Fields fields) {
  Options options;
  for (const auto& entry : given) {
    const auto key = nb::cast<std::string>(entry.first);
    bool known = false;
    try {
      fields(options, [&](std::string_view name, auto& member) {
        if (name != key) return;
        assign(member, entry.second);
        known = true;
      });
    } catch (const nb::cast_error&) {
      // The value is not quoted, since it may be the secret.
      raise({ErrorCode::invalid_argument, "`" + key + "` has the wrong type, or is out of range"});
    }
    if (!known) raise({ErrorCode::invalid_argument, "there is no option `" + key + "`"});
  }
  return options;
}

}  // namespace

BorrowMut to_borrow(nb::handle lent) {
  if (lent.is_none()) return {};
  const auto fields = nb::borrow<nb::tuple>(lent);
  return {PyLong_AsVoidPtr(fields[0].ptr()), nb::cast<std::size_t>(fields[1]),
          DataType{nb::cast<std::uint8_t>(fields[2])},
          fields[3].is_none() ? MemoryKind::host : MemoryKind::device};
}

MasterOptions to_master_options(const nb::dict& given) {
  return read<MasterOptions>(given, [](MasterOptions& self, auto field) {
    field("listen", self.listen), field("founding_delay", self.founding_delay);
    field("allow_minority", self.allow_minority), field("insecure", self.insecure);
    field("secret", self.secret), field("secret_file", self.secret_file);
    field("debug", self.debug), field("relay", self.relay), field("backup", self.backup);
  });
}

JoinOptions to_join_options(const nb::dict& given) {
  return read<JoinOptions>(given, [](JoinOptions& self, auto field) {
    field("master", self.master), field("min_peers", self.min_peers), field("group", self.group);
    field("name", self.name), field("site", self.site), field("rank_key", self.rank_key);
    field("connect_timeout", self.connect_timeout), field("join_timeout", self.join_timeout);
    field("peer_timeout", self.peer_timeout), field("master_timeout", self.master_timeout);
    field("call_timeout", self.call_timeout), field("port", self.port);
    field("interface", self.interface), field("advertise", self.advertise);
    field("backup", self.backup), field("advertise_backup", self.advertise_backup);
    field("secret", self.secret), field("secret_file", self.secret_file);
    field("encrypt", self.encrypt), field("checksums", self.checksums);
    field("streams", self.streams), field("max_in_flight_bytes", self.max_in_flight_bytes);
    field("engine", self.engine), field("transport", self.transport);
    field("algorithm", self.algorithm), field("zero_copy", self.zero_copy);
    field("reactors", self.reactors), field("cores", self.cores), field("debug", self.debug);
    field("topology", self.topology);
  });
}

TopicOptions to_topic_options(const nb::dict& given) {
  auto options = read<TopicOptions>(given, [](TopicOptions& self, auto field) {
    field("master", self.master), field("topic", self.topic), field("name", self.name);
    field("site", self.site), field("shard", self.shard), field("shards", self.shards);
    field("connect_timeout", self.connect_timeout), field("peer_timeout", self.peer_timeout);
    field("port", self.port), field("interface", self.interface);
    field("advertise", self.advertise), field("debug", self.debug), field("stream", self.stream);
    field("secret", self.secret), field("secret_file", self.secret_file);
  });
  options.interrupt = &is_interrupted;
  return options;
}

PublishOptions to_publish_options(const nb::dict& given) {
  return read<PublishOptions>(
      given, [](PublishOptions& self, auto field) { field("stream", self.stream); });
}

UpdateOptions to_update_options(const nb::dict& given) {
  return read<UpdateOptions>(given, [](UpdateOptions& self, auto field) {
    field("timeout", self.timeout), field("stream", self.stream);
  });
}

CallOptions to_call_options(const nb::dict& given) {
  return read<CallOptions>(given, [](CallOptions& self, auto field) {
    field("on_peer_loss", self.on_peer_loss), field("restore", self.restore);
    field("scale", self.scale), field("timeout", self.timeout), field("stream", self.stream);
    field("quantize", self.quantize.codec), field("rounding", self.quantize.rounding);
    field("residual", self.quantize.residual), field("between_sites", self.quantize.between_sites);
    field("top_k", self.quantize.top_k), field("value_bits", self.quantize.value_bits);
    field("stream_ordered", self.stream_ordered), field("factor", self.factor);
    field("leave_on_failure", self.leave_on_failure);
  });
}

SyncOptions to_sync_options(const nb::dict& given) {
  return read<SyncOptions>(given, [](SyncOptions& self, auto field) {
    field("strategy", self.strategy), field("timeout", self.timeout), field("stream", self.stream);
    field("progress", self.progress);
  });
}

}  // namespace ferrule::python
