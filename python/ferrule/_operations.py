"""The collectives and messages, in a form that blocks and in one that returns a `Pending`."""

from collections.abc import Callable, Sequence
from typing import Generic, NoReturn, TypeVar, Unpack

from ferrule import _native
from ferrule._errors import InvalidArgument
from ferrule._memory import Array, Lent, lend
from ferrule._options import CallOptions, Seconds, choose, for_native
from ferrule._streams import Stream, add_stream

ANY_RANK = -1

Outcome = TypeVar("Outcome")
Counts = Sequence[int] | None


def refuse(member: _native.Member, call: str, error: Exception) -> NoReturn:
    """A call that is refused still takes its place, or the others' would match our next one."""
    member.refuse(f"{call}: {error}".encode(errors="replace").decode())
    raise InvalidArgument(f"{call}: {error}") from None


def _nothing_like(lent: Lent | None) -> Lent | None:
    return None if lent is None else (0, 0, lent[2], None, None)


class Operations(Generic[Outcome]):
    """Every member makes the same collective calls in the same order, from one thread at a time.

    Arrays are used where they lie. They must be contiguous, and their shapes are ignored. Without
    `out` a call works in place. Counts are of elements, with one entry for each rank.

    With `stream_ordered`, a call on device memory holds its stream until its result is in place.
    The form that blocks then returns once the stream has passed the call.
    """

    def __init__(
        self, member: _native.Member, conclude: Callable[[_native.Operation], Outcome]
    ) -> None:
        self._member = member
        self._conclude = conclude

    def _call(
        self,
        call: str,
        array: Array | None,
        out: Array | None,
        options: CallOptions,
        op: str = "sum",
        root: int = 0,
        counts: Counts = None,
        receive_counts: Counts = None,
    ) -> Outcome:
        try:
            output = None if out is None else lend(out, "array" if out is array else "output", True)
            source = (
                output if array is out else None if array is None else lend(array, "input", False)
            )
            if output is None and source is None and call not in ("barrier", "count_waiting"):
                raise InvalidArgument("the array is None")
            native = for_native(options)
            residual = factor = None
            if "residual" in native:
                residual = native["residual"] = lend(native["residual"], "residual", True)
            if "factor" in native:
                factor = native["factor"] = lend(native["factor"], "factor", False)
            add_stream(native, source, output, residual, factor)
            lent = (
                source or _nothing_like(output),
                output or _nothing_like(source),
                residual,
                factor,
            )
            operation = self._member.start(
                call, lent, choose("op", op), root, counts, receive_counts, native
            )
        except TypeError:
            refuse(self._member, call, InvalidArgument("a root or a count is no integer in range"))
        except Exception as error:
            refuse(self._member, call, error)
        return self._conclude(operation)

    def _transmit(
        self, sending: bool, array: Array, rank: int, tag: int, **options: Unpack[CallOptions]
    ) -> Outcome:
        lent = lend(array, "array", not sending)
        native = for_native(options)
        add_stream(native, lent)
        try:
            operation = self._member.transmit(sending, lent, rank, tag, native)
        except TypeError:
            raise InvalidArgument(f"the rank {rank!r} or the tag {tag!r} is out of range") from None
        return self._conclude(operation)

    def all_reduce(
        self,
        array: Array,
        op: str = "sum",
        *,
        out: Array | None = None,
        **options: Unpack[CallOptions],
    ) -> Outcome:
        """Every rank gets the reduction of all arrays."""
        return self._call("all_reduce", array, array if out is None else out, options, op)

    def barrier(self, **options: Unpack[CallOptions]) -> Outcome:
        """Ends once every rank has called it."""
        return self._call("barrier", None, None, options)

    def broadcast(
        self,
        array: Array,
        root: int = 0,
        *,
        out: Array | None = None,
        **options: Unpack[CallOptions],
    ) -> Outcome:
        """Every rank gets the root's array."""
        return self._call("broadcast", array, array if out is None else out, options, root=root)

    def reduce(
        self,
        array: Array,
        op: str = "sum",
        root: int = 0,
        *,
        out: Array | None = None,
        **options: Unpack[CallOptions],
    ) -> Outcome:
        """The root gets the reduction of all arrays."""
        return self._call("reduce", array, array if out is None else out, options, op, root)

    def all_gather(
        self, array: Array, out: Array, *, counts: Counts = None, **options: Unpack[CallOptions]
    ) -> Outcome:
        """Every rank gets all arrays, in rank order."""
        return self._call("all_gather", array, out, options, counts=counts)

    def reduce_scatter(
        self,
        array: Array,
        out: Array,
        op: str = "sum",
        *,
        counts: Counts = None,
        **options: Unpack[CallOptions],
    ) -> Outcome:
        """Rank `r` gets part `r` of the reduction."""
        return self._call("reduce_scatter", array, out, options, op, counts=counts)

    def gather(
        self, array: Array, out: Array | None, root: int = 0, **options: Unpack[CallOptions]
    ) -> Outcome:
        """The root gets all arrays, in rank order. The others need no `out`."""
        return self._call("gather", array, out, options, root=root)

    def scatter(
        self, array: Array | None, out: Array, root: int = 0, **options: Unpack[CallOptions]
    ) -> Outcome:
        """Rank `r` gets part `r` of the root's array. The others need no `array`."""
        return self._call("scatter", array, out, options, root=root)

    def all_to_all(
        self,
        array: Array,
        out: Array | None = None,
        *,
        send_counts: Counts = None,
        receive_counts: Counts = None,
        **options: Unpack[CallOptions],
    ) -> Outcome:
        """Part `r` of each array goes to rank `r`. Only equal parts can be exchanged in place."""
        out = array if out is None else out
        return self._call(
            "all_to_all", array, out, options, counts=send_counts, receive_counts=receive_counts
        )

    def scan(
        self,
        array: Array,
        op: str = "sum",
        *,
        out: Array | None = None,
        **options: Unpack[CallOptions],
    ) -> Outcome:
        """Rank `r` gets the reduction of the arrays of ranks 0 to `r`."""
        return self._call("scan", array, array if out is None else out, options, op)

    def exclusive_scan(
        self,
        array: Array,
        op: str = "sum",
        *,
        out: Array | None = None,
        **options: Unpack[CallOptions],
    ) -> Outcome:
        """Rank `r` gets the reduction of ranks 0 to `r - 1`. Rank 0 writes nothing."""
        return self._call("exclusive_scan", array, array if out is None else out, options, op)

    def count_waiting(self) -> Outcome:
        """A collective whose `Report.waiting` is the number of peers that ask to be admitted."""
        return self._call("count_waiting", None, None, {})

    def send(
        self,
        array: Array,
        to: int,
        tag: int = 0,
        *,
        timeout: Seconds | None = None,
        stream: Stream | None = None,
        stream_ordered: bool = False,
        leave_on_failure: bool = False,
    ) -> Outcome:
        """Ends when the matching receive has the data. It is outside the order of collectives."""
        return self._transmit(
            True,
            array,
            to,
            tag,
            timeout=timeout,
            stream=stream,
            stream_ordered=stream_ordered,
            leave_on_failure=leave_on_failure,
        )

    def receive(
        self,
        array: Array,
        source: int = ANY_RANK,
        tag: int = 0,
        *,
        timeout: Seconds | None = None,
        stream: Stream | None = None,
        stream_ordered: bool = False,
        leave_on_failure: bool = False,
    ) -> Outcome:
        """Messages of one sender and tag match in order, and must agree in count and type."""
        return self._transmit(
            False,
            array,
            source,
            tag,
            timeout=timeout,
            stream=stream,
            stream_ordered=stream_ordered,
            leave_on_failure=leave_on_failure,
        )
