"""How much of what this machine has sent on each TCP connection its peer has yet to take, from Linux's tables."""

import contextlib
import functools
import ipaddress
import sys
import time
from pathlib import Path

PERIOD_S = 0.1  # for which one reading of the tables serves all callers


def connection_name(server: tuple[str, int], client: tuple[str, int]) -> str:
    """Both ends as the kernel prints them."""
    return f"{_end(*server)} {_end(*client)}"


def unsent_bytes() -> dict[str, int]:
    """By connection name."""
    return _read_tables(time.monotonic() // PERIOD_S)


def unsent_connections(port: int) -> set[str]:
    """This machine's connections from that port whose client has yet to take all that was sent."""
    return {name for name, size in unsent_bytes().items() if size and name.split()[0].endswith(f":{port:04X}")}


def _end(host: str, port: int) -> str:
    packed = ipaddress.ip_address(host).packed
    words = (int.from_bytes(packed[at : at + 4], sys.byteorder) for at in range(0, len(packed), 4))
    return "".join(f"{word:08X}" for word in words) + f":{port:04X}"


@functools.lru_cache(maxsize=1)
def _read_tables(period: float) -> dict[str, int]:
    rows: list[list[str]] = []
    for table in ("tcp", "tcp6"):
        with contextlib.suppress(OSError):
            rows += map(str.split, Path("/proc/net", table).read_text().splitlines()[1:])
    return {f"{row[1]} {row[2]}": int(row[4].partition(":")[0], 16) for row in rows}
