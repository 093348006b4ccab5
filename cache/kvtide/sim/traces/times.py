"""A trace's times: dates, or numbers in a unit that the file does not state."""

import re
from collections.abc import Sequence
from datetime import UTC, datetime

from kvtide.errors import InputError
from kvtide.sim.traces.rows import MOONCAKE, TimeUnit, TraceRow

PER_SECOND: dict[TimeUnit, int] = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
UNIX_TIMES_S = 1e9, 4e9  # the years 2001 to 2096
# Times with fractions are seconds if requests are closer than the first on average, and milliseconds beyond the second.
UNCLEAR_GAPS = 5, 100

_NUMBER = re.compile(r"[+-]?(?=\.?\d)\d{0,20}(?:\.(\d*))?(?:e([+-]?\d{1,2}))?", re.IGNORECASE)
_YEAR_FIRST = re.compile(r"(\d{4})[/.-](\d\d?)[/.-](\d\d?)(?:[ T]+(\d\d?)(:.*?))?(?: UTC)?")


def parse_time(text: str) -> float | datetime:
    """Parse a number, or a date that begins with its year. The caller puts the column's name before any error."""
    number = _NUMBER.fullmatch(text)
    if number and len(number[1] or "") >= int(number[2] or 0):  # not 1.7E+09, which has lost its last digits
        return float(text)
    iso = text
    if match := _YEAR_FIRST.fullmatch(text):
        year, month, day, hour, rest = match.groups()
        iso = f"{year}-{month:0>2}-{day:0>2}T{hour or 0:0>2}{rest or ''}"
    try:
        date = datetime.fromisoformat(iso)
    except ValueError:
        raise InputError(f"is {text[:40]!r}. Write a plain number, or a date like 2023-11-16 18:15:46.68") from None
    return date if date.tzinfo else date.replace(tzinfo=UTC)


def time_unit_of(rows: Sequence[TraceRow]) -> TimeUnit | None:
    """Infer the unit of these rows' times. Returns None if they are dates, or there are none.

    The first rule that applies decides: the unit that makes them Unix times; for Mooncake's keys with fractions, the
    mean gap between requests; the format's usual unit.
    """
    numbers = [row.time for row in rows if isinstance(row.time, float)]
    if not numbers:
        return None
    first = rows[0]
    least = min(numbers)
    most = max(numbers)
    for unit, per_second in PER_SECOND.items():
        if UNIX_TIMES_S[0] <= least / per_second and most / per_second < UNIX_TIMES_S[1]:
            return unit
    if first.format.time_unit is None:
        raise InputError(
            f"{first.where}: the time is a number of no known unit. Write dates, or set --trace-time-unit."
        )
    if first.format is not MOONCAKE or len(numbers) == 1 or all(number.is_integer() for number in numbers):
        return first.format.time_unit
    gap = (most - least) / (len(numbers) - 1)
    if UNCLEAR_GAPS[0] <= gap < UNCLEAR_GAPS[1]:
        raise InputError(
            f"{first.where}: the times have fractions and are {gap:.3g} apart on average, which could be seconds or "
            "milliseconds. Set --trace-time-unit to s or ms."
        )
    return "s" if gap < UNCLEAR_GAPS[0] else "ms"


def seconds_of(rows: Sequence[TraceRow], unit: TimeUnit | None) -> list[float | None]:
    """Each row's time in seconds, from any one origin. None for a turn that follows the answer before it."""
    first = next((row.time for row in rows if row.time is not None), None)
    seconds: list[float | None] = []
    sessions = set()
    for row in rows:
        if isinstance(row.time, datetime) and isinstance(first, datetime):
            seconds.append((row.time - first).total_seconds())
        elif isinstance(row.time, float) and isinstance(first, float):
            seconds.append(row.time / PER_SECOND[unit or "s"])
        elif row.time is not None:
            raise InputError(f"{row.where}: the trace has both dates and numbers for times. Use one kind.")
        elif row.turn and row.turn.session in sessions:
            seconds.append(None)
        elif first is None:
            seconds.append(0.0)
        else:
            raise InputError(f"{row.where}: this request has no timestamp, and others have. Give it one.")
        if row.turn:
            sessions.add(row.turn.session)
    return seconds
