"""A digest of users' functions and objects, which changes with what they do.

It must also be the same in every process and on every rank. So of a large object, such as a
program's arguments, it counts only the parts that the code reads. It leaves out whatever the code
itself changes, and the insides of libraries.
"""

import inspect
import re
import sys
from collections import ChainMap, deque
from collections.abc import Callable, Iterable, MutableMapping
from contextlib import suppress
from enum import Enum
from functools import partial
from hashlib import blake2b
from pathlib import PurePath
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

from pipeline.writing.digests.bytecode import Step, instructions_of, uses_in
from pipeline.writing.digests.reflection import (
    ABSENT,
    attribute_of,
    bound,
    is_library,
    is_library_namespace,
    stable_name,
)

_PLAIN = {type(None), bool, int, float, complex, str, bytes}
# Classes are given by name, since their libraries need not be installed.
_MAPPINGS = {"dict", "mappingproxy", "UserDict", "ChainMap", "DictConfig"}
_SETS = {"set", "frozenset", "dict_keys", "dict_items"}
_SEQUENCES = {"list", "tuple", "deque", "array", "dict_values", "ListConfig"}
_SHOWN_BY_REPR = {
    *("int", "float", "str", "bytes", "bytearray", "range", "slice", "Decimal", "Fraction", "date"),
    *("timedelta", "PurePath", "dtype", "itemgetter", "attrgetter", "methodcaller", "Buckets"),
}
_CHANGING_METHODS = {
    *("append", "appendleft", "extend", "insert", "add", "update", "subtract", "setdefault"),
    *("pop", "popleft", "popitem", "remove", "discard", "clear", "move_to_end"),
}
# Python, a chain or torch calls these, so the user's code need not name them.
_CALLED_FOR_US = (
    *("__call__", "__contains__", "__getitem__", "__getattr__", "__iter__", "__next__", "__len__"),
    *("__enter__", "run", "forward"),
)
_PER_PROCESS = {
    *("rank", "local_rank", "global_rank", "node_rank", "world_size", "device"),
    *("__name__", "__file__"),
}
_DEEPEST = 50  # well within Python's limit on recursion
_MANY = 1000  # members. A larger collection of plain data is hashed by `repr`, which is faster.


def digest_of(value: Any) -> str:
    """Returns a hash of the value, and of the code and the values that its functions use."""
    digester = _Digester()
    while True:
        # What one function shows may bear on a value that was already described.
        known = len(digester.changed), len(digester.loose)
        digester.seen = {}
        text = digester.text_of(value)
        if known == (len(digester.changed), len(digester.loose)):
            return _hash([text])


class _Digester:
    """Each table that has ids in its keys also holds the objects, so that no id is reused."""

    def __init__(self) -> None:
        # What the code changes: (id, ...) for a whole value, and (id, key) for one part of it.
        self.changed: dict[tuple[int, Any], Any] = {}
        # Paths from variables whose values are unknown. Any object that is passed on may be one.
        self.loose: dict[tuple[tuple[Step, ...], str], None] = {}
        self.seen: MutableMapping[Any, tuple[str, Any]] = {}
        self._large: dict[int, tuple[str, Any]] = {}  # plain data, the same in every round
        self._depth = 0

    def text_of(self, value: Any) -> str:
        if type(value) is str and value.startswith("cuda:"):
            return "'cuda'"
        if type(value) in _PLAIN:
            return hex(value) if type(value) is int else repr(value)  # repr() refuses a long int
        if (id(value), ...) in self.changed:
            return "changed"
        return self._once(id(value), value, partial(self._parts_of, value))

    def _once(self, key: Any, value: Any, parts: Callable[[], Iterable[str]]) -> str:
        if key not in self.seen and self._depth < _DEEPEST:
            self.seen[key] = type(value).__name__, value  # for a cycle, and for an odd object
            self._depth += 1
            with suppress(Exception):
                self.seen[key] = _hash(parts()), value
            self._depth -= 1
        return self.seen[key][0] if key in self.seen else "deep"

    def _parts_of(self, value: Any) -> list[str]:
        kind = type(value)
        if kind is CodeType:
            return [f"{op.name} {self.text_of(op.argument)}" for op in instructions_of(value)]
        if issubclass(kind, FunctionType | MethodType | partial):
            return [self._call(value, (), {})]
        if issubclass(kind, type | ModuleType):
            if is_library(value):
                return [stable_name(value)]
            bases = [self.text_of(base) for base in getattr(value, "__bases__", ())]
            return bases + self._members(value, ("__init__", "__post_init__", *_CALLED_FOR_US))
        parts = [stable_name(kind), *self._contents(value)]
        is_record = kind.__name__.endswith("Namespace") or hasattr(kind, "__dataclass_fields__")
        if is_record or not is_library(kind):
            parts += self._members(value, _CALLED_FOR_US)
        return parts

    def _contents(self, value: Any) -> list[str]:
        """Returns what the value holds as an instance of a library's class."""
        bases = _library_bases(value)
        names = {base.__name__ for base in bases}
        if Enum in bases:
            return [self.text_of(value._name_), self.text_of(value._value_)]
        if names & (_MAPPINGS | _SETS | _SEQUENCES):
            return [self._collection(value, names)]
        if re.Pattern in bases:
            return [repr(value.pattern), repr(value.flags)]
        if np.memmap in bases or torch.nn.Parameter in bases:  # a file, or a model's weights
            return [str(value.shape)]
        if torch.Tensor in bases:
            flat = value.detach().cpu().contiguous().reshape(-1).view(torch.uint8)
            return [str(value.dtype), str(value.shape), self.text_of(flat.numpy())]
        if np.ndarray in bases or np.generic in bases:
            if value.dtype.hasobject:
                return [self.text_of(value.tolist())]
            return [str(value.dtype), str(value.shape), blake2b(value.tobytes()).hexdigest()]
        if names & {"DataFrame", "Series", "Index"}:
            return [self.text_of(sys.modules["pandas"].util.hash_pandas_object(value).to_numpy())]
        if names & _SHOWN_BY_REPR:
            show: Any = bases[0].__repr__
            return [re.sub(r" at 0x\w+", "", show(value))]
        if not callable(value):
            return []
        arguments = _kept_arguments(value, bases)
        if is_library(type(value)):  # it may be a ufunc, or a method such as `pattern.search`
            arguments["itself"] = getattr(value, "__name__", ""), getattr(value, "__self__", None)
        return [self.text_of(arguments)]

    def _collection(self, value: Any, names: set[str]) -> str:
        if id(value) in self._large:
            return self._large[id(value)][0]
        members = list(value.items() if names & _MAPPINGS else value)
        if len(members) > _MANY and _is_plain(members):
            texts = list(map(repr, members))
            self._large[id(value)] = _hash(texts if names & _SEQUENCES else sorted(texts)), value
            return self._large[id(value)][0]
        if names & _SEQUENCES:
            return _hash(map(self.text_of, members))
        if names & _SETS:
            return _hash(sorted(map(self._apart, members)))
        # A dict that was made from a set has no fixed order either.
        entries = {self._apart(key): part for key, part in members if self._counts(value, key)}
        return _hash(f"{key} {self.text_of(entries[key])}" for key in sorted(entries))

    def _apart(self, member: Any) -> str:
        """Describes one of several members, so that their order cannot decide where cycles end."""
        if type(member) in _PLAIN or _is_plain([member]):
            return repr(member)
        seen = self.seen
        if isinstance(seen, ChainMap):  # or a graph of sets would take exponential time
            return type(member).__name__
        self.seen = ChainMap({}, seen)
        text = self.text_of(member)
        self.seen = seen
        return text

    def _counts(self, owner: Any, key: Any) -> bool:
        return (id(owner), key) not in self.changed and not _is_per_process(key)

    def _members(self, value: Any, methods: Iterable[str]) -> list[str]:
        """Returns the attributes that the code may use, of an object that it passes on."""
        uses = [((Step(name, True),), "read") for name in methods] + list(self.loose)
        kind = value if issubclass(type(value), type) else type(value)
        texts = set()
        for path, action in uses:
            name = path[0].key
            if name == "__dict__" and kind is not value:
                stored = getattr(value, "__dict__", {})
                texts.add(self.text_of({k: stored[k] for k in stored if self._counts(value, k)}))
            elif attribute_of(value, name) is not ABSENT:
                text = self._follow(value, path, action)
                if text:
                    texts.add(f"{name} {text}")
                for base in kind.__mro__[1:]:
                    inherited = vars(base).get(name)  # which super() may call
                    if type(inherited) is FunctionType and not is_library(inherited):
                        texts.add(self.text_of(bound(inherited, value)))
        return sorted(texts)

    def _call(self, function: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> str:
        """Describes a function of which these arguments are known."""
        if isinstance(function, partial):
            return self._call(function.func, function.args + args, function.keywords | keywords)
        if isinstance(function, MethodType):
            return self._call(function.__func__, (function.__self__, *args), keywords)
        if not isinstance(function, FunctionType):
            return self.text_of([function, args, keywords])
        if not is_library(function):
            key = id(function), *map(id, args), *keywords, *map(id, keywords.values())
            parts = partial(self._function, function, args, keywords)
            return self._once(key, (function, args, keywords), parts)
        if hasattr(function, "__wrapped__"):  # by a decorator such as torch.no_grad()
            return self._call(function.__wrapped__, args, keywords)
        return self.text_of([stable_name(function), args, keywords])

    def _function(self, fn: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> list[str]:
        code = fn.__code__
        positional = code.co_varnames[: code.co_argcount]
        named = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        given = keywords | dict(zip(positional, args, strict=False))
        defaults = dict(zip(positional[::-1], (fn.__defaults__ or ())[::-1], strict=False))
        known = defaults | (fn.__kwdefaults__ or {}) | given
        extra = args[len(positional) :], {k: v for k, v in keywords.items() if k not in named}
        cells = dict(zip(code.co_freevars, fn.__closure__ or (), strict=True))
        uses = [use for use in uses_in(code) if not _is_per_process(use.variable)]
        rebound = {use.variable for use in uses if use.action == "assign" and not use.path}
        parts = [self.text_of(code), self.text_of(extra)]
        for scope, name, path, action in uses:
            if scope == "global":
                parts.append(self._follow(fn.__globals__, (Step(name, False), *path), action))
            elif scope == "function" and name in cells:
                parts.append(
                    self._follow(cells[name], (Step("cell_contents", True), *path), action)
                )
            elif scope == "function" and name in known and name not in rebound:
                parts.append(self._follow(known[name], path, action))
                if name not in given:  # a caller may pass something else
                    self._loosen(path, action)
            else:
                parts.append(self.text_of(known.get(name)))
                self._loosen(path, action)
        if {"vars", "asdict", "astuple"} & set(code.co_names):
            self._loosen((Step("__dict__", True),), "read")
        if "getattr" in code.co_names:
            self._loosen(tuple(Step(c, True) for c in code.co_consts if type(c) is str), "read")
        return parts

    def _follow(self, value: Any, path: tuple[Step, ...], action: str) -> str:
        """Describes the part of the value that the path leads to, as far as that can be told."""
        while path:
            if is_library_namespace(value):
                return stable_name(value)
            if path[0] == Step("get", True) and path[1:] and _is_mapping(value):
                path = path[1:]
            step = path[0]
            owner = vars(value) if issubclass(type(value), ModuleType) else value
            if action != "read" and len(path) == 1:
                self.changed[id(owner), step.key] = owner
            if not self._counts(owner, step.key) or (id(owner), ...) in self.changed:
                return ""
            part = _part_of(value, step)
            if part is ABSENT:
                break
            value, path = part, path[1:]
        if path and issubclass(type(value), list | dict | set | deque | bytearray | np.ndarray):
            calls_a_change = path[-1].is_attribute and path[-1].key in _CHANGING_METHODS
            if calls_a_change or action != "read":
                self.changed[id(value), ...] = value
        self._loosen(path, action)
        return self.text_of(value)

    def _loosen(self, path: tuple[Step, ...], action: str) -> None:
        for at, step in enumerate(path):
            # A plain assignment usually fills a new object, as in `self.size = args.size`.
            if step.is_attribute and not (action == "assign" and at == len(path) - 1):
                self.loose[path[at:], action] = None


def _part_of(value: Any, step: Step) -> Any:
    if step.is_attribute:
        found = attribute_of(value, step.key)
        if found is not ABSENT or hasattr(type(value), step.key):
            return found
    with suppress(Exception):
        if step.key is not ... and _is_mapping(value):
            return value.get(step.key)
    return ABSENT


def _kept_arguments(value: Any, bases: list[Any]) -> dict[str, Any]:
    """Returns the constructor's arguments that a library's transform has kept as attributes."""
    is_model = torch.nn.Module in bases and list(value.parameters())
    if is_model or hasattr(type(value), "tokenize"):
        return {}
    if any("to_json_string" in vars(base) for base in bases):  # Hugging Face's image processors
        return {"json": value.to_json_string()}
    names = {"__wrapped__", "_modules"}
    for base in bases:
        if inspect.isfunction(base.__init__):
            names.update(inspect.signature(base.__init__).parameters)
    stored = getattr(value, "__dict__", {})
    return {name: stored[name] for name in names if name in stored}


def _library_bases(value: Any) -> list[type]:
    return list(filter(is_library, type(value).__mro__))


def _is_mapping(value: Any) -> bool:
    return any(base.__name__ in _MAPPINGS for base in _library_bases(value))


def _is_per_process(name: Any) -> bool:
    return type(name) is str and name.lower() in _PER_PROCESS


def _is_plain(values: list[Any]) -> bool:
    """Whether `repr` shows these values whole, and alike in every process."""
    for _ in range(5):
        kinds = set(map(type, values)) - _PLAIN
        containers = {kind for kind in kinds if not issubclass(kind, np.generic | PurePath)}
        if not containers or not containers <= {tuple, list, dict}:
            return not containers
        inner: list[Any] = []
        for value in values:
            if type(value) in containers:
                inner += value
            if type(value) is dict:
                inner += value.values()
        values = inner
    return False


def _hash(parts: Iterable[str]) -> str:
    return blake2b("\n".join(parts).encode(errors="surrogatepass"), digest_size=16).hexdigest()
