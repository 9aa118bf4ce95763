"""One exception for each `ErrorCode`. docs/guarantees.md says what to do about each."""


class Error(RuntimeError):
    """Any failure of Ferrule's. The message names the operation, the peer and the cause."""


class InvalidArgument(Error, ValueError):
    """This peer's own input was refused, and nothing was written."""


class ResourceError(Error):
    """The operating system refused something: memory, a port, a thread."""


class Unreachable(Error):
    """No master answered, or two peers that both stay in the group cannot connect."""


class ProtocolError(Error):
    """The other end is not Ferrule, speaks another version or has another secret."""


class Timeout(Error):
    """The deadline passed. A collective failed alike on every peer."""


class Mismatch(Error):
    """The peers made different calls. It failed alike on every peer."""


class PeerLost(Error):
    """The members changed. It failed alike on every survivor."""


class Interrupted(Error):
    """A link broke during a call that cannot be run again."""


class OutcomeUnknown(Error):
    """This peer is out of the group: evicted, aborted or cut off."""


class Closed(Error):
    """The communicator was closed before the call, or belongs to the parent process."""


class NoState(Error):
    """`sync` found no member with a valid state to send."""


BY_CODE: tuple[type[Error], ...] = (
    Error,
    InvalidArgument,
    ResourceError,
    Unreachable,
    ProtocolError,
    Timeout,
    Mismatch,
    PeerLost,
    Interrupted,
    OutcomeUnknown,
    Closed,
    NoState,
)
