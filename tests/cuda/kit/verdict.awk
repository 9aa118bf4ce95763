# Judges the two targets. Each line of the input has a name, and its microseconds out of place and
# in place in one round. A speed is that of the medians, in the placement that is worse for Ferrule.

{
  round = ++rounds[$1]
  took[$1, "out", round] = $2 + 0
  took[$1, "in", round] = $3 + 0
  if (round == 1) names[++named] = $1
}

function median(name, placement,    count, sorted, from, to, value) {
  count = rounds[name]
  for (from = 1; from <= count; ++from) {
    value = took[name, placement, from]
    for (to = from; to > 1 && sorted[to - 1] > value; --to) sorted[to] = sorted[to - 1]
    sorted[to] = value
  }
  return (sorted[int((count + 1) / 2)] + sorted[int(count / 2) + 1]) / 2
}

# The least median of the names with that beginning, or 0 if there is none.
function best(beginning, placement,    at, least, time) {
  for (at = 1; at <= named; ++at) {
    if (index(names[at], beginning) != 1) continue
    time = median(names[at], placement)
    if (!least || time < least) least = time
  }
  return least + 0
}

function judge(label, name, rival, needed, may_tie,    out, within, speed, met) {
  if (!best(name, "in") || !best(rival, "in")) {
    printf "  %-24s not measured\n", label
    return
  }
  out = best(rival, "out") / best(name, "out")
  within = best(rival, "in") / best(name, "in")
  speed = out < within ? out : within
  met = speed > needed || (may_tie && speed == needed)
  printf "  %-24s %s, at %.1f%% of its speed\n", label, met ? "met" : "MISSED", 100 * speed
}

END {
  printf "\nAll-reduce of %s among %d peers over TCP, median ms out of place and in place:\n",
    size, peers
  for (at = 1; at <= named; ++at) {
    name = names[at]
    printf "  %-24s %10.2f %10.2f\n", name, median(name, "out") / 1000, median(name, "in") / 1000
  }
  print "Target: 85% of the speed of host buffers"
  judge("blocking calls", "staged", "host", 0.85, 1)
  judge("stream-ordered calls", "ordered", "host", 0.85, 1)
  print "Target: ahead of NVIDIA's NCCL over sockets, at its best setting"
  judge("blocking calls", "staged", "nvidia", 1, 0)
  judge("Ferrule's libnccl.so.2", "libnccl", "nvidia", 1, 0)
  if (tolower(size) !~ /^ *(256 *m(i?b)?|268435456) *$/) print "The targets are set for 256M."
  if (devices < peers) {
    print "Peers shared a GPU. NCCL's kernels then take turns on it, so NCCL may be slower than"
    print "with a GPU for each peer. All copies also shared that GPU's link to the host."
  }
}
