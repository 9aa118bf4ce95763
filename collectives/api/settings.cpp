#include "collectives/api/settings.h"

#include <sched.h>
#include <strings.h>

#include "collectives/schedules/algorithm_names.h"
#include "engine/base/clock.h"
#include "engine/base/diagnostics.h"
#include "engine/base/environment.h"
#include "engine/net/address.h"
#include "engine/net/secret.h"
#include "engine/stream/path_meter.h"
#include "master/control/messages.h"

namespace ferrule {
namespace {

/// `names` are in the order of the enumerators.
template <class Choice>
Result<void> fill(Choice& choice, const char* variable,
                  std::initializer_list<std::string_view> names) {
  if (static_cast<std::size_t>(choice) >= names.size()) {
    return invalid("the option for {} is out of range", variable);
  }
  if (choice != Choice::automatic) return {};
  // People also type the enumerator's name, where `names` has "auto".
  if (::strcasecmp(environment_text(variable).c_str(), "automatic") == 0) return {};
  const auto index = environment_choice(variable, names);
  if (!index) return index.error();
  choice = static_cast<Choice>(*index);
  return {};
}

/// `text` is what this peer will tell the others to dial.
Result<void> check_dialable(std::string_view field, const std::string& text) {
  // Without a port of its own it gets the one that is listened on, which is never 0.
  const auto address = Address::numeric(text, 1);
  if (!address || (!address->is_wildcard() && address->port() != 0)) return {};
  return invalid("`{}` is \"{}\", which other peers cannot dial: {}", field, text,
                 address->is_wildcard() ? "give an address at which they reach this host"
                                        : "give a port other than 0, or none");
}

Result<void> check_texts(JoinOptions& options) {
  for (std::string* text :
       {&options.master, &options.group, &options.name, &options.site, &options.interface,
        &options.advertise, &options.backup, &options.advertise_backup}) {
    *text = std::string(trim(*text));
  }
  if (options.master.empty()) options.master = environment_text("FERRULE_MASTER");
  if (options.interface.empty()) options.interface = environment_text("FERRULE_SOCKET_IFNAME");

  if (options.master.empty()) return invalid("no master: set `master` or FERRULE_MASTER");
  const auto master = Endpoint::parse(options.master, default_master_port);
  if (!master) return master.error();
  if (master->port == 0)
    return invalid("bad address \"{}\": a master has no port 0", options.master);
  options.master = master->text();
  for (const auto& [field, text] :
       {std::pair{"advertise", &options.advertise}, std::pair{"backup", &options.backup},
        std::pair{"advertise_backup", &options.advertise_backup}}) {
    const auto address = Address::numeric(*text);
    if (!text->empty() && !address) return invalid("`{}`: {}", field, address.error().message);
    const bool announces_wildcard =
        address && address->is_wildcard() && options.advertise_backup.empty();
    // `backup` is listened on, so it may have port 0: the others are told the port that it gets.
    if (text == &options.backup && !announces_wildcard) continue;
    if (auto dialable = check_dialable(field, *text); !dialable) return dialable;
  }
  if (options.backup.empty() && !options.advertise_backup.empty())
    return invalid("`advertise_backup` needs `backup`");
  auto secret = find_secret(options.secret, options.secret_file);
  if (!secret) return secret.error();
  options.secret = std::move(*secret);
  if (!options.interface.empty()) {
    const auto address = Address::of_interface(options.interface, AF_INET);
    if (!address)
      return invalid("`interface` or FERRULE_SOCKET_IFNAME: {}", address.error().message);
  }
  for (const auto& [field, text] :
       {std::pair{"group", &options.group}, std::pair{"name", &options.name},
        std::pair{"site", &options.site}}) {
    if (!is_valid_name(*text)) {
      return invalid("`{}` must have at most {} bytes and no control character", field,
                     max_name_bytes);
    }
  }
  return {};
}

Result<void> check_numbers(JoinOptions& options) {
  if (options.min_peers < 1 || options.min_peers > max_peers) {
    return invalid("`min_peers` is {}; it must be from 1 to {}", options.min_peers, max_peers);
  }
  if (options.reactors < 1 || options.reactors > max_reactors) {
    return invalid("`reactors` is {}; it must be from 1 to {}", options.reactors, max_reactors);
  }
  if (options.streams > max_streams) {
    return invalid("`streams` is {}; it must be from 1 to {}, or 0 to adapt", options.streams,
                   max_streams);
  }
  if (!options.cores.empty() && options.cores.size() != options.reactors) {
    return invalid("`cores` has {} entries for {} reactors", options.cores.size(),
                   options.reactors);
  }
  for (const int core : options.cores) {
    if (core < 0 || core >= CPU_SETSIZE) return invalid("`cores`: there is no core {}", core);
  }
  for (auto* timeout : {&options.connect_timeout, &options.join_timeout, &options.call_timeout}) {
    if (timeout->count() <= 0)
      return invalid("a timeout of {} ms is not positive", timeout->count());
    *timeout = std::min(*timeout, longest_wait);
  }
  if (options.peer_timeout < min_peer_timeout || options.peer_timeout > max_peer_timeout) {
    return invalid("`peer_timeout` is {} ms; it must be from 50 ms to 24 h",
                   options.peer_timeout.count());
  }
  options.master_timeout = std::min(options.master_timeout, longest_wait);
  if (options.master_timeout.count() != 0 && options.master_timeout < 2 * options.peer_timeout) {
    return invalid(
        "`master_timeout` must be 0 or at least twice `peer_timeout` ({:g} s), or this peer "
        "would give up before a master could decide",
        to_seconds(options.peer_timeout));
  }
  if (options.call_timeout <= options.peer_timeout) {
    return invalid(
        "`call_timeout` must be longer than `peer_timeout` ({:g} s), or no call would "
        "outlast a frozen peer",
        to_seconds(options.peer_timeout));
  }
  return {};
}

}  // namespace

Result<JoinOptions> resolve_options(JoinOptions options) {
  for (const Result<void>& check :
       {configure_debug_log(options.debug),
        fill(options.engine, "FERRULE_ENGINE", {"auto", "io_uring", "epoll"}),
        fill(options.transport, "FERRULE_TRANSPORT", {"auto", "tcp"}),
        fill(options.topology, "FERRULE_TOPOLOGY", {"auto", "fixed"}),
        fill(options.algorithm, "FERRULE_ALGO", algorithm_names), check_texts(options),
        check_numbers(options)}) {
    if (!check) return check.error();
  }
  return options;
}

}  // namespace ferrule
