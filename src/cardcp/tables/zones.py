"""Time zones. A column of dates is read on the local clock of its training rows."""

from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo, available_timezones

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from cardcp.errors import CardcpError

Times = NDArray[np.datetime64]
Offsets = NDArray[np.timedelta64]  # from UTC, and NaT for a time that has none

_KNOWN = np.array(["1900", "2200"], "datetime64[us]")  # beyond these years, zones do not change
_SEASONAL = ("America/", "Asia/", "Atlantic/", "Australia/", "Europe/", "Pacific/", "Africa/Cairo")


def offsets_in(zone: str, instants: Times) -> Offsets:
    """Return a zone's offset at each of some times in UTC."""
    utc = pd.DatetimeIndex(instants.clip(*_KNOWN))
    try:
        return (utc.tz_localize("UTC").tz_convert(zone).tz_localize(None) - utc).to_numpy()
    except (KeyError, ValueError):
        raise CardcpError(
            f"the time zone {zone!r} is unknown. Name one like Europe/Paris, or upgrade tzdata."
        ) from None


def possible_zones(clocks: Times, offsets: Offsets) -> list[str]:
    """Return the zones in which local times have these offsets, one for each rule of summer time.

    A winter of +01:00 may be from Paris or from Lagos. Offsets of several places give no zone.
    """
    rows = pd.DataFrame({"at": clocks - offsets, "offset": offsets}).dropna()
    rows = rows[rows["at"].between(datetime(1971, 1, 1), datetime(2099, 1, 1))].sort_values("at")
    if not len(rows):
        return []
    sample = pd.concat([rows[:: len(rows) // 50 + 1], rows.drop_duplicates("offset", keep="last")])
    seen = [(at.to_pydatetime().replace(tzinfo=UTC), by) for at, by in sample.to_numpy(object)]
    weeks = [max(seen)[0] + timedelta(weeks=n) for n in range(53)]
    rules: dict[tuple[timedelta | None, ...], str] = {}
    if rows["offset"].nunique() == 1:
        minutes = int(seen[0][1].total_seconds() // 60)
        fixed = "{}{:02}:{:02}".format("-" if minutes < 0 else "+", *divmod(abs(minutes), 60))
        rules[(seen[0][1],) * len(weeks)] = fixed
    for name in sorted(name for name in available_timezones() if name.startswith(_SEASONAL)):
        zone = ZoneInfo(name)
        if all(at.astimezone(zone).utcoffset() == offset for at, offset in seen):
            rules.setdefault(tuple(at.astimezone(zone).utcoffset() for at in weeks), name)
    return [*rules.values()]


def local_times(clocks: Times, offsets: Offsets, zones: Sequence[str]) -> Times:
    """Convert times to the local time of `zones`. Where the zones disagree, return NaT.

    A time stays as it is written if it has no offset, or the offset of one of the zones.
    """
    if not zones or np.isnat(offsets).all():
        return clocks
    own = np.array([offsets_in(zone, clocks - offsets) for zone in zones])
    moved = np.where((own == own[0]).all(0), clocks - offsets + own[0], np.datetime64("NaT", "us"))
    return np.where(np.isnat(offsets) | (own == offsets).any(0), clocks, moved)
