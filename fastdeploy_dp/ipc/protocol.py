"""The version of the messages that our processes exchange.

Two versions of this package can meet: a worker node joins a head that runs another one, or the package is
upgraded while a launcher runs and a rank then restarts. The first message of each such contact names the
sender's protocol, and a different number is refused with a message that says so.

Raise PROTOCOL_VERSION for any change that the other side would misread. A new field with a default is not
such a change. Every message has an explicit tag, so renaming its class changes nothing on the wire.

`upgrade` works between versions of one protocol, so the protocol also covers what a launcher hands to its
successor (launcher/upgrade/handover.py) and the columns in counters.py.
"""

import msgspec

PROTOCOL_VERSION = 2
UNVERSIONED = 1  # the first release, whose messages name no version


class _Versioned(msgspec.Struct):
    protocol: int = UNVERSIONED


def protocol_of(message: bytes) -> int:
    """Reads only the version from a JSON message. Raises msgspec.DecodeError if it is not a JSON object."""
    return msgspec.json.decode(message, type=_Versioned).protocol
