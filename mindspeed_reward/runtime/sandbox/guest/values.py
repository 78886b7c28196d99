"""The types that cross between the tests and the program as data: how each is taken apart, and put together again.

The receiver builds a real value of its own from the parts, so no method that the sender wrote comes with it.
"""

from __future__ import annotations

import collections
import sys
from collections import abc, namedtuple
from importlib import import_module
from operator import index, is_

TYPE_CHECKING = False  # `typing` would add a tenth to the time of a short run.
if TYPE_CHECKING:
    from typing import Any

SCALARS = frozenset({type(None), bool, int, float, str})

# `refill(value, parts)` is for values that change in place. With `empty`, a value is made first and so may hold itself.
Form = namedtuple("Form", "parts build refill empty", defaults=(None, None))


def kind_of(cls: type) -> str:
    return f"{str(cls.__module__).partition('.')[0]}.{cls.__name__}"


def unchanged(before: Any, now: Any) -> bool:
    """Whether two lists of parts are the same. What changes in place is watched by itself, so identity will do."""
    return len(before) == len(now) and (all(map(is_, before, now)) or all(map(_same_part, before, now)))


def _same_part(before: Any, now: Any) -> bool:
    if before is now or type(before) is not type(now):
        return before is now
    if type(now) in SCALARS or type(now) is bytes:
        return before == now or (before != before and now != now)
    form = FORMS.get(kind_of(type(now)))
    return form is not None and not form.refill and unchanged(form.parts(before), form.parts(now))


def data_maker(cls: type) -> Any:
    """What gives the data in an object of a class that does not itself cross, such as a named tuple. Else None."""
    for base in cls.__mro__:
        if base in (int, float, str):
            return base.__str__ if base is str else base
        if form := FORMS.get(kind_of(base)):
            return lambda value: form.build(*form.parts(value))
    makers = ((abc.Mapping, dict), (abc.Set, set), (abc.Sequence, list))
    return next((make for kind, make in makers if issubclass(cls, kind)), index if hasattr(cls, "__index__") else None)


def _container(empty: Any, parts: Any, fill: Any) -> Form:
    def refill(value: Any, items: list) -> Any:
        value.clear()
        fill(value, items)
        return value

    return Form(parts, lambda *items: refill(empty(), list(items)), refill, empty)


def _entries(mapping: Any) -> list:
    return [*mapping, *mapping.values()]


def _fill_mapping(mapping: Any, items: list) -> None:
    half = len(items) // 2
    for number in range(half):
        mapping[items[number]] = items[half + number]


def _fill_defaultdict(mapping: Any, items: list) -> None:
    mapping.default_factory = items[0]
    _fill_mapping(mapping, items[1:])


def _record(path: str, *fields: str) -> Form:
    """A class that is built from these attributes of its own, or with none from its text."""
    module, name = path.split(".")
    return Form(
        lambda value: [getattr(value, field) for field in fields] if fields else [str(value)],
        lambda *parts: getattr(import_module(module), name)(*parts),
    )


def _clock(name: str, *fields: str) -> Form:
    def parts(value: Any) -> list:
        zone = value.tzinfo
        if zone is not None and kind_of(type(zone)) not in FORMS:
            zone = import_module("datetime").timezone(value.utcoffset(), value.tzname() or "")
        return [value.fold, *(getattr(value, field) for field in fields), zone]

    return Form(parts, lambda fold, *rest: getattr(import_module("datetime"), name)(*rest, fold=fold))


def _array_parts(array: Any) -> list:
    if array.dtype.names:
        raise TypeError("a structured array")
    return [array.dtype.str, array.shape, tuple(array.flat) if array.dtype.hasobject else array.tobytes()]


def _array(dtype: str, shape: tuple, data: Any) -> Any:
    numpy = import_module("numpy")
    if isinstance(data, tuple):
        return numpy.fromiter(data, object, len(data)).reshape(shape)
    return numpy.frombuffer(data, dtype).reshape(shape).copy() if data else numpy.zeros(shape, dtype)


def _column_parts(column: Any) -> tuple:
    if str(column.dtype) == "category":
        return ("category", column.dtype.categories, column.dtype.ordered, tuple(column.array.codes.tolist()))
    if isinstance(column.dtype, sys.modules["numpy"].dtype):
        return ("numpy", *_array_parts(column.to_numpy()))
    return (str(column.dtype), tuple(column))


def _column(kind: str, *parts: Any) -> Any:
    pandas = import_module("pandas")
    if kind == "category":
        return pandas.Series(pandas.Categorical.from_codes(parts[2], parts[0], parts[1]))
    values = _array(*parts) if kind == "numpy" else pandas.array(list(parts[0]), dtype=kind)
    return pandas.Series(values, dtype=values.dtype)


def _index(column: tuple, name: Any, frequency: str | None) -> Any:
    values = _column(*column)
    labels = import_module("pandas").Index(values, dtype=values.dtype, name=name, tupleize_cols=False)
    return type(labels)(labels, freq=frequency) if frequency else labels


def _frame(rows: Any, names: Any, *columns: tuple) -> Any:
    frame = import_module("pandas").DataFrame(dict(enumerate(_column(*c) for c in columns)), index=range(len(rows)))
    return frame.set_axis(rows, axis=0).set_axis(names, axis=1)


def _series(rows: Any, name: Any, column: tuple) -> Any:
    series = _column(*column).set_axis(rows)
    series.name = name
    return series


def _pandas(build: Any, parts: Any) -> Form:
    return Form(parts, build, lambda value, new: value.__init__(build(*new)))


def _alias_parts(alias: Any) -> list:
    """`List[int]`, `list[int]` or `int | None`, as the name or the class in front, and what is in the brackets."""
    origin = getattr(alias, "__origin__", None)
    is_union = origin is None or str(origin) == "typing.Union"
    front = "Union" if is_union else getattr(alias, "_name", None) or origin
    if not _is_alias(front, alias.__args__):
        raise TypeError("an alias that stays at home")
    return [front, *alias.__args__]


def _is_alias(front: Any, arguments: tuple) -> bool:
    # Text in the brackets is code, which `typing` may run.
    is_known = front in ("Dict", "FrozenSet", "List", "Set", "Tuple", "Union", dict, frozenset, list, set, tuple)
    return is_known and all(isinstance(one, type) or kind_of(type(one)) in _ALIASES or one is ... for one in arguments)


def _alias(front: Any, *arguments: Any) -> Any:
    if not _is_alias(front, arguments):
        raise TypeError("not an alias")
    return (getattr(import_module("typing"), front) if isinstance(front, str) else front)[arguments]


_ALIASES = ("types.GenericAlias", "types.UnionType", "typing._GenericAlias", "typing._UnionGenericAlias")
_TIME = ("hour", "minute", "second", "microsecond")
_NUMPY_SCALAR = Form(lambda value: _array_parts(sys.modules["numpy"].asarray(value)), lambda *parts: _array(*parts)[()])
_NUMPY_SCALARS = "bool bool_ longlong str_ bytes_ datetime64 timedelta64 float16 float32 float64 complex64 complex128"
_INDEX = Form(lambda labels: [_column_parts(labels), labels.name, labels.dtype.kind in "mM" and labels.freqstr], _index)

FORMS: dict[str, Form] = {
    "builtins.list": _container(list, list, list.extend),
    "builtins.set": _container(set, list, set.update),
    "builtins.dict": _container(dict, _entries, _fill_mapping),
    "builtins.bytearray": _container(bytearray, lambda data: [bytes(data)], lambda data, new: data.extend(new[0])),
    "builtins.tuple": Form(list, lambda *items: items),
    "builtins.frozenset": Form(list, lambda *items: frozenset(items)),
    "builtins.bytes": Form(lambda data: [data.hex()], bytes.fromhex),
    "builtins.complex": _record("builtins.complex", "real", "imag"),
    "builtins.range": _record("builtins.range", "start", "stop", "step"),
    "builtins.slice": _record("builtins.slice", "start", "stop", "step"),
    "builtins.ellipsis": Form(lambda _: [], lambda: ...),
    "builtins.NotImplementedType": Form(lambda _: [], lambda: NotImplemented),
    "collections.Counter": _container(collections.Counter, _entries, _fill_mapping),
    "collections.OrderedDict": _container(collections.OrderedDict, _entries, _fill_mapping),
    "collections.defaultdict": _container(
        collections.defaultdict, lambda mapping: [mapping.default_factory, *_entries(mapping)], _fill_defaultdict
    ),
    "collections.deque": _container(
        collections.deque, lambda queue: [queue.maxlen, *queue], lambda queue, new: queue.__init__(new[1:], new[0])
    ),
    **dict.fromkeys(_ALIASES, Form(_alias_parts, _alias)),
    "array.array": Form(
        lambda items: [items.typecode, items.tobytes()], lambda *parts: import_module("array").array(*parts)
    ),
    "datetime.date": _record("datetime.date", "year", "month", "day"),
    "datetime.time": _clock("time", *_TIME),
    "datetime.datetime": _clock("datetime", "year", "month", "day", *_TIME),
    "datetime.timedelta": _record("datetime.timedelta", "days", "seconds", "microseconds"),
    "datetime.timezone": Form(
        lambda zone: list(zone.__getinitargs__()), lambda *parts: import_module("datetime").timezone(*parts)
    ),
    "re.Pattern": Form(lambda found: [found.pattern, found.flags], lambda *parts: import_module("re").compile(*parts)),
    "fractions.Fraction": _record("fractions.Fraction", "numerator", "denominator"),
    "zoneinfo.ZoneInfo": _record("zoneinfo.ZoneInfo", "key"),
    **{path: _record(path) for path in ("decimal.Decimal", "uuid.UUID", "pathlib.PosixPath", "pathlib.PurePosixPath")},
    **{f"ipaddress.IPv{v}{of}": _record(f"ipaddress.IPv{v}{of}") for v in "46" for of in ("Address", "Network")},
    "numpy.ndarray": Form(_array_parts, _array, lambda array, parts: array.__setitem__(..., _array(*parts))),
    **{f"numpy.{name}": _NUMPY_SCALAR for name in _NUMPY_SCALARS.split()},
    **{f"numpy.{sign}int{bits}": _NUMPY_SCALAR for sign in ("", "u") for bits in (8, 16, 32, 64)},
    "pandas.DataFrame": _pandas(
        _frame, lambda frame: [frame.index, frame.columns, *(_column_parts(column) for _, column in frame.items())]
    ),
    "pandas.Series": _pandas(_series, lambda series: [series.index, series.name, _column_parts(series)]),
    **{f"pandas.{of}Index": _INDEX for of in ("", "Datetime", "Timedelta", "Categorical", "Period", "Interval")},
    "pandas.RangeIndex": Form(
        lambda rows: [rows.start, rows.stop, rows.step, rows.name],
        lambda *parts: import_module("pandas").RangeIndex(*parts[:3], name=parts[3]),
    ),
    "pandas.MultiIndex": Form(
        lambda rows: [tuple(rows.names), *map(rows.get_level_values, range(rows.nlevels))],
        lambda names, *levels: import_module("pandas").MultiIndex.from_arrays(levels, names=names),
    ),
    "pandas.Timestamp": Form(
        lambda time: [time.to_datetime64(), time.tz and str(time.tz)],
        lambda time, zone: (
            import_module("pandas").Timestamp(time, tz="UTC").tz_convert(zone)
            if zone
            else import_module("pandas").Timestamp(time)
        ),
    ),
    "pandas.Timedelta": _record("pandas.Timedelta", "asm8"),
    "pandas.Interval": _record("pandas.Interval", "left", "right", "closed"),
    "pandas.Period": Form(
        lambda period: [str(period), period.freqstr], lambda *parts: import_module("pandas").Period(*parts)
    ),
    "pandas.NAType": Form(lambda _: [], lambda: import_module("pandas").NA),
    "pandas.NaTType": Form(lambda _: [], lambda: import_module("pandas").NaT),
    "torch.Tensor": Form(
        lambda tensor: _array_parts(tensor.detach().numpy()),
        lambda *parts: import_module("torch").from_numpy(_array(*parts)),
    ),
}
