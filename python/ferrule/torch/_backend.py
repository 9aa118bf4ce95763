"""What PyTorch gets when it asks for the backend "ferrule".

Where PyTorch lets Python derive from `Backend`, it gets one, and its own process group dispatches
to it as to Gloo. Older versions get a whole process group instead. Both are Python classes, so that
one build serves every version of PyTorch.
"""
# mypy: disable-error-code="override, assignment, misc"

import dataclasses
import inspect
import traceback
from collections.abc import Iterable, Sequence
from datetime import timedelta
from typing import Any, Self

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

import ferrule
from ferrule.torch._calls import Calls
from ferrule.torch._fixed_group import FixedGroup
from ferrule.torch._messages import Batches
from ferrule.torch._monitored_barrier import MonitoredBarrier
from ferrule.torch._ordered_work import OrderedWork
from ferrule.torch._rendezvous import Founding
from ferrule.torch._work import Done, Work


def _can_derive_backend() -> bool:
    """Some versions let Python derive one, but never ask its `Work` whether it has completed."""

    class Probe(c10d.Backend):
        def barrier(self, opts: Any) -> Done:
            return Done([])

    try:
        probe = Probe(0, 1)
    except TypeError:
        return False
    through_cpp: Any = c10d.Backend
    return bool(through_cpp.barrier(probe, dist.BarrierOptions()).is_completed())


CAN_DERIVE_BACKEND = _can_derive_backend()


class _Common(Calls):
    supports_coalescing = False
    supports_splitting = True

    def _found(self, founding: Founding, options: dict[str, Any]) -> None:
        self._founding, self._pg_options = founding, options
        self._group = FixedGroup(founding, options)
        self._monitored_barrier = MonitoredBarrier(self._group)
        self._batches = Batches(self._group)

    def _part(self, store: Any, ranks: Sequence[int], name: str, timeout: timedelta) -> Founding:
        return dataclasses.replace(
            self._founding,
            store=store,
            rank=list(ranks).index(self._founding.rank),
            global_ranks=[self._founding.global_ranks[rank] for rank in ranks],
            name=name,
            timeout=timeout,
        )

    def monitored_barrier(self, timeout: Any = None, wait_all_ranks: bool = False) -> None:
        """C++ passes options in place of the timeout."""
        timeout = getattr(timeout, "timeout", timeout)
        is_unset = timeout is None or timeout < timedelta(0)
        self._monitored_barrier(self._group.timeout if is_unset else timeout, wait_all_ranks)

    def shutdown(self) -> None:
        self._group.close()

    def abort(self) -> None:
        self._group.close(abort=True)

    def set_timeout(self, timeout: timedelta) -> None:
        self._group.set_timeout(timeout)

    _set_default_timeout = set_timeout

    @property
    def options(self) -> Any:
        if CAN_DERIVE_BACKEND:
            options: Any = c10d.Backend.Options("ferrule")
        else:  # In some versions only the kinds that are derived from it can be made.
            options = c10d.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
        options._timeout = self._group.timeout
        options.global_ranks_in_group = list(self._founding.global_ranks)
        options.group_name = self._founding.name
        return options

    def getBackendName(self) -> str:
        return "ferrule"

    def _get_sequence_number_for_group(self) -> int:
        return self._group.collectives_made

    def _set_sequence_number_for_group(self) -> None:
        """Every rank counts from 0."""

    def _enable_collectives_timing(self) -> None:
        """As in Gloo, there is nothing to turn on."""

    def eager_connect_single_device(self, device: torch.device) -> None:
        """A group is connected from the start."""

    def perform_nocolor_split(self, device: torch.device) -> None:
        """A new group is founded by its own ranks alone."""


class Backend(_Common, c10d.Backend):
    def __init__(self, founding: Founding, options: dict[str, Any]) -> None:
        c10d.Backend.__init__(self, founding.rank, founding.size)
        self._found(founding, options)

    @property
    def supports_coalescing(self) -> bool:
        return self._batches.is_asked_for()

    def start_coalescing(self) -> None:
        self._batches.begin()

    def end_coalescing(self) -> dist.Work:
        return self._batches.end()

    def split(self, store: Any, ranks: Sequence[int], opts: Any) -> Self | None:
        if self._founding.rank not in ranks:
            return None
        founding = self._part(store, ranks, opts.group_name, opts._timeout)
        return type(self)(founding, self._pg_options)

    def merge(self, store: Any, opts: Any, rank: int, size: int) -> Self:
        founding = Founding(store, rank, range(size), opts.group_name, opts._timeout)
        return type(self)(founding, self._pg_options)


class ProcessGroup(_Common, dist.ProcessGroup):
    """Its base class looks much up in C++ backends, of which it has none."""

    def __init__(self, founding: Founding, options: dict[str, Any]) -> None:
        dist.ProcessGroup.__init__(self, founding.rank, founding.size)
        self._name, self._description = founding.name, "undefined"
        self._found(founding, options)

    @property
    def _device_types(self) -> list[torch.device]:
        """None while PyTorch sets the group up, or it would look for a C++ backend to hook."""
        if (config := dist.distributed_c10d._world.pg_backend_config.get(self)) is None:
            return []
        return list(map(torch.device, dist.BackendConfig(config).get_device_backend_map()))

    def _collective(self, *arguments: Any) -> dist.Work:
        work = super()._collective(*arguments)
        if c10d._allow_inflight_collective_as_graph_input() and isinstance(work, Work):
            work.register()
        return work

    def split_group(
        self,
        ranks: Sequence[int],
        timeout: timedelta | None = None,
        opts: Any = None,
        group_name: str | None = None,
        group_desc: str | None = None,
        device_types: Any = None,
    ) -> Self | None:
        if self._founding.rank not in ranks:
            return None
        name = group_name or f"{self._name}:split:{list(ranks)}"
        store = c10d.PrefixStore(f"{name}/", self._founding.store)
        part = type(self)(
            self._part(store, ranks, name, timeout or self._group.timeout), self._pg_options
        )
        part._set_group_desc(group_desc or f"{self._description}:split")
        return part

    def getGroupName(self) -> Any:
        return self._name

    def getGroupDesc(self) -> str:
        return self._description

    def _set_group_name(self, name: str) -> None:
        self._name = name

    def _set_group_desc(self, description: str) -> None:
        self._description = description

    def _get_backend(self, device: torch.device) -> Self:
        return self

    def get_group_store(self) -> Any:
        return self._founding.store

    name = _get_backend_name = _Common.getBackendName
    get_backend = _get_backend
    group_name = property(getGroupName)
    group_desc = property(getGroupDesc)


class NamedGroup(dist.ProcessGroup):
    """PyTorch's own group but for its name, which is "custom" for any backend from outside."""

    def __init__(self, plain: dist.ProcessGroup, backend: Backend, devices: Iterable[str]) -> None:
        dist.ProcessGroup.__init__(self, plain.get_group_store(), backend.rank(), backend.size())
        self.bound_device_id = plain.bound_device_id
        kind = dist.ProcessGroup.BackendType.CUSTOM
        self._set_default_backend(kind)
        for device in devices:
            self._register_backend(torch.device(device), kind, backend)

    def getBackendName(self) -> str:
        return "ferrule"


def _named_if_alone(group: Any, backend: Backend) -> Backend | NamedGroup:
    """PyTorch adds no other backend to a group that it is given, and no wrapper for debugging."""
    # It does not tell a backend what others the group is to have, but its caller's frame does.
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    helper = next((f for f in frames if f.f_code.co_name == "_new_process_group_helper"), None)
    config = helper and helper.f_locals.get("backend_config")
    plain = getattr(group, "process_group", None)
    if not config or plain is None or c10d.get_debug_level() == c10d.DebugLevel.DETAIL:
        return backend
    names = config.get_device_backend_map()
    return NamedGroup(plain, backend, names) if set(names.values()) == {"ferrule"} else backend


def create(group: Any, options: Any) -> Backend | dist.ProcessGroup:
    """`group` is what PyTorch tells a backend of a new group, and `options` the `pg_options`."""
    if isinstance(options, c10d.Backend.Options):
        options = None  # They are meant for the other backend of a mixed name.
    if options is not None and not hasattr(options, "keys"):
        raise ferrule.InvalidArgument(f"pg_options is a {type(options).__name__}, and not a dict")
    global_ranks = group.global_ranks_in_group or range(group.group_size)
    founding = Founding(group.store, group.group_rank, global_ranks, group.group_id, group.timeout)
    if not CAN_DERIVE_BACKEND:
        return ProcessGroup(founding, dict(options or {}))
    return _named_if_alone(group, Backend(founding, dict(options or {})))


def _hide_from_the_compiler(*classes: type) -> None:
    """As `torch.compiler.disable`, which costs time in each call, and seconds for its import."""
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    for members in map(vars, classes):
        for function in filter(inspect.isfunction, members.values()):
            frames.set_code_exec_strategy(function.__code__, skip)
            vars(function)["_torchdynamo_disable"] = True


_hide_from_the_compiler(Calls, _Common, Backend, ProcessGroup, NamedGroup, Work, OrderedWork, Done)
