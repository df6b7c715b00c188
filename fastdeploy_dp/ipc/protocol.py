"""The version of the messages that our processes exchange.

Two versions of this package can meet: a worker node joins a head that runs another one, an operator's command
is newer than the launcher, or `upgrade` hands over. The first message of each such contact names the sender's
protocol, and a different number is refused with a message that says so.

Raise PROTOCOL_VERSION for any change that the other side would misread. A new field with a default is not
such a change, but a new name for a message is, since its tag is the name of its class. `Describe` and
`Failed` must stay as they are, or another version could not be told why it is refused.

`upgrade` works between versions of one protocol, so the protocol also covers what a controller leaves to the
next (launcher/state.py), what it says to its parent (launcher/parent_link.py) and the columns in counters.py.
"""

import msgspec

PROTOCOL_VERSION = 3


class _Versioned(msgspec.Struct):
    protocol: int


def protocol_of(message: bytes) -> int:
    """Reads only the version from a JSON message. Raises msgspec.DecodeError if it has none."""
    return msgspec.json.decode(message, type=_Versioned).protocol
