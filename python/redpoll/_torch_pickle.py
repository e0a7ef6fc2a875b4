"""Reads a file of `torch.save` without running any of its code.

PyTorch's own `weights_only` reader refuses sound files: newer pickle protocols, and subclasses of
dict or list anywhere in them. Here no name in the file is ever looked up. Each stands for one of
this module's few functions, which only record their arguments, or else for an inert object.
Tensors are made from those records afterwards, and only for the entry that is wanted.
"""

import collections
import contextlib
import io
import mmap
import pickle
import struct
import zipfile
from collections.abc import Callable, Iterator, Sized
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import torch

from redpoll._torch import MAX_DENSE

_OLD_MAGIC = 0x1950A86A20F9469CFC6C
# Deflate can't shrink anything by more than this factor.
_MAX_RATIO = 1032
# All views together may take _MAX_REPEATS times the bytes of their storages, plus _MAX_EXPANDED.
_MAX_REPEATS, _MAX_EXPANDED = 64, 1 << 30
# A tuple can hold another tuple twice, level after level, so that hashing it takes years.
_MAX_KEY_ITEMS = 256
# A pickle can also give one long list to many calls. All their arguments together may have
# _MAX_ARGUMENTS items, plus _MAX_ARGUMENTS_PER_BYTE for each byte of the pickle.
_MAX_ARGUMENTS_PER_BYTE, _MAX_ARGUMENTS = 8, 1 << 20
_STORAGES = {
    "Double": "float64",
    "Float": "float32",
    "Half": "float16",
    "BFloat16": "bfloat16",
    "Long": "int64",
    "Int": "int32",
    "Short": "int16",
    "Char": "int8",
    "Byte": "uint8",
    "Bool": "bool",
    "ComplexFloat": "complex64",
    "ComplexDouble": "complex128",
    "QInt32": "int32",
}


class NotWeights(Exception):
    """The file may be sound, but what it holds is no model that can be read."""


class Inert:
    """Stands in for any other class or function that a file names, and for what that makes."""

    def __new__(cls, *args: object, **kwargs: object) -> Self:
        made = super().__new__(cls)
        # A named tuple is made from its items, which may be weights.
        vars(made)["arguments"] = args
        return made

    def __setstate__(self, state: object) -> None:
        vars(self)["is_module"] = isinstance(state, dict) and "_modules" in state

    def __call__(self, *args: object) -> Self:
        return self

    # A subclass of dict, list or set is filled through these. Its items may be the weights.
    def __setitem__(self, key: object, value: object) -> None:
        vars(self).setdefault("entries", {})[key] = value

    def append(self, item: object) -> None:
        pass

    add = append


class _Storage(NamedTuple):
    key: str
    dtype: Any


class Unmade:
    """A tensor whose data has not been read yet. `make` reads it."""

    __slots__ = ("is_bare_scalar", "make")

    def __init__(self, make: Callable[[], Any], is_bare_scalar: bool = False) -> None:
        self.make, self.is_bare_scalar = make, is_bare_scalar

    def __setstate__(self, state: object) -> None:
        pass


def _refused(what: str) -> Callable[..., Unmade]:
    def make() -> Any:
        raise NotWeights(what)

    return lambda *_: Unmade(make)


def _parameter(data: Unmade, *_: object) -> Unmade:
    # A parameter is a weight even if it is a scalar, so `is_bare_scalar` is dropped.
    return Unmade(data.make)


def _checked_key(key: Any) -> Any:
    parts, size = [key], 0
    for part in parts:
        size += len(part) if isinstance(part, tuple | frozenset) else 0
        size += part.bit_length() // 64 if isinstance(part, int) else 0
        size += len(part) // 64 if isinstance(part, str | bytes) and part is not key else 0
        if size > _MAX_KEY_ITEMS:
            raise NotWeights(f"it has a key of over {_MAX_KEY_ITEMS} items")
        parts.extend(part if isinstance(part, tuple | frozenset) else ())
    return key


def _checking_keys(opcode: bytes, keys: slice) -> Callable[[Any], None]:
    """The opcode's handler, which first checks the size of the `keys` that it will hash."""
    load = pickle._Unpickler.dispatch[opcode[0]]

    def checked(unpickler: Any) -> None:
        for key in unpickler.stack[keys]:
            _checked_key(key)
        load(unpickler)

    return checked


def _counting_arguments(opcode: bytes, count: int) -> Callable[[Any], None]:
    """The opcode's handler, which first counts the items of the stack's top `count` values."""
    load = pickle._Unpickler.dispatch[opcode[0]]

    def counted(unpickler: Any) -> None:
        unpickler.count_items(unpickler.stack[-count:])
        load(unpickler)

    return counted


# The Python implementation, since the one in C allocates as much as a file's memo indices ask for.
class _Unpickler(pickle._Unpickler):
    dispatch: ClassVar[dict[int, Any]] = pickle._Unpickler.dispatch | {
        # Python's own handler allocates the length that the file claims, before it reads any data.
        pickle.BYTEARRAY8[0]: pickle._Unpickler.dispatch[pickle.BINBYTES8[0]],
        pickle.SETITEM[0]: _checking_keys(pickle.SETITEM, slice(-2, -1)),
        pickle.SETITEMS[0]: _checking_keys(pickle.SETITEMS, slice(0, None, 2)),
        pickle.DICT[0]: _checking_keys(pickle.DICT, slice(0, None, 2)),
        pickle.ADDITEMS[0]: _checking_keys(pickle.ADDITEMS, slice(None)),
        pickle.FROZENSET[0]: _checking_keys(pickle.FROZENSET, slice(None)),
        pickle.REDUCE[0]: _counting_arguments(pickle.REDUCE, 1),
        pickle.BUILD[0]: _counting_arguments(pickle.BUILD, 1),
        pickle.NEWOBJ[0]: _counting_arguments(pickle.NEWOBJ, 1),
        pickle.NEWOBJ_EX[0]: _counting_arguments(pickle.NEWOBJ_EX, 2),
        pickle.STACK_GLOBAL[0]: _counting_arguments(pickle.STACK_GLOBAL, 2),
    }

    def __init__(self, file: Any, size: int, read: Callable[[str], Any]) -> None:
        super().__init__(file, encoding="utf-8", errors="replace")
        self._read, self._contents = read, dict[str, Any]()
        self._room_for_views, self._room_for_sparse = _MAX_EXPANDED, MAX_DENSE
        self._room_for_arguments = _MAX_ARGUMENTS + _MAX_ARGUMENTS_PER_BYTE * size
        self.storages: dict[str, _Storage] = {}

    def count_items(self, values: Any) -> Any:
        """Counts the items of `values`, and of those that are in a tuple there. Gives them back."""
        for value in values:
            for part in (value, *value) if isinstance(value, tuple) else (value,):
                self._room_for_arguments -= len(part) if isinstance(part, Sized) else 0
        if self._room_for_arguments < 0:
            raise NotWeights("it uses the same values so often that it would take too long to read")
        return values

    def _bytes_of(self, key: str) -> Any:
        if key not in self._contents:
            self._contents[key] = self._read(key)
            self._room_for_views += _MAX_REPEATS * len(self._contents[key])
        return self._contents[key]

    def persistent_load(self, saved: Any) -> Any:
        if saved[0] != "storage":
            # The old format has each class of a whole module here.
            return saved[1]
        if len(saved) > 5 and saved[5] is not None:
            raise NotWeights("it has views of storages, from before PyTorch 0.4")
        name = saved[1].__name__.rpartition(".")[2].removesuffix("Storage")
        key = str(saved[2]) if isinstance(saved[2], str | int) else ""
        storage = _Storage(key, getattr(torch, _STORAGES.get(name, "uint8")))
        return self.storages.setdefault(storage.key, storage)

    def find_class(self, module: str, name: str) -> Any:
        """Gives a new object each time, since a pickle can set the attributes of what it gets."""
        known: dict[str, Callable[..., Any]] = {
            "collections.OrderedDict": lambda pairs=(): collections.OrderedDict(
                (_checked_key(key), value) for key, value in pairs
            ),
            "collections.defaultdict": lambda *_: {},
            "_codecs.encode": lambda text, _: text.encode("latin-1"),
            "torch.Size": tuple,
            "torch.serialization._get_layout": str.lower,
            "torch._tensor._rebuild_from_type_v2": lambda make, _, args, __: make(*args),
            "torch._utils._rebuild_tensor": self._dense,
            "torch._utils._rebuild_tensor_v2": self._dense,
            "torch._utils._rebuild_tensor_v3": self._dense_of_dtype,
            "torch._utils._rebuild_sparse_tensor": self._sparse,
            "torch._utils._rebuild_parameter": _parameter,
            "torch._utils._rebuild_parameter_with_state": _parameter,
            "torch._utils._rebuild_device_tensor_from_cpu_tensor": lambda data, *_: data,
            "torch._utils._rebuild_qtensor": _refused(
                "a quantised tensor, whose mean would be meaningless"
            ),
            "torch._utils._rebuild_meta_tensor_no_storage": _refused("a meta tensor, without data"),
            "torch._utils._rebuild_nested_tensor": _refused("a nested tensor"),
            "torch._utils._rebuild_wrapper_subclass": _refused(
                "a subclass of tensor, such as a quantised or a sharded one"
            ),
        }
        if function := known.get(f"{module}.{name}"):
            return lambda *args: function(*self.count_items(args))
        if (module, name) in (("__builtin__", "bytes"), ("builtins", "bytes")):
            return lambda: b""
        return type(f"{module}.{name}", (Inert,), {})

    def _dense_of_dtype(self, storage: _Storage, *args: Any) -> Unmade:
        dtype = vars(torch).get(args[5].__name__.removeprefix("torch."))
        if not isinstance(dtype, torch.dtype):
            return _refused(f"a tensor of the unknown dtype {args[5].__name__}")()
        return self._dense(storage._replace(dtype=dtype), *args[:5], *args[6:])

    def _dense(
        self, storage: _Storage, offset: int, shape: Any, strides: Any, *rest: Any
    ) -> Unmade:
        flags = rest[2] if len(rest) > 2 and rest[2] else {}

        def make() -> Any:
            if 0 in shape:
                return torch.empty(shape, dtype=storage.dtype)
            raw = self._bytes_of(storage.key)
            # This checks that the view lies within the storage.
            tensor = torch.frombuffer(raw, dtype=storage.dtype).as_strided(shape, strides, offset)
            self._room_for_views -= tensor.nbytes
            if self._room_for_views < 0:
                raise NotWeights("a view, with which the model is far larger than its storages")
            tensor = tensor.conj() if flags.get("conj") else tensor
            return -tensor if flags.get("neg") else tensor

        return Unmade(make, is_bare_scalar=shape == ())

    def _sparse(self, layout: str, parts: Any) -> Unmade:
        def make() -> Any:
            count = 2 if layout == "torch.sparse_coo" else 3
            made = [*(part.make() for part in parts[:count]), parts[count]]
            if layout == "torch.sparse_coo":
                tensor = torch.sparse_coo_tensor(*made, check_invariants=True)
            else:
                kinds = torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc
                kind = {str(kind): kind for kind in kinds}[layout]
                tensor = torch.sparse_compressed_tensor(*made, layout=kind, check_invariants=True)
            self._room_for_sparse -= tensor.numel() * tensor.element_size()
            if self._room_for_sparse < 0:
                raise NotWeights(f"sparse, and all such take over {MAX_DENSE >> 30} GiB when dense")
            return tensor

        return Unmade(make)


@contextlib.contextmanager
def opened(path: Path) -> Iterator[Any]:
    """What the file holds, with `Unmade` tensors, which can be made until the block ends."""
    with path.open("rb") as file:
        # The tensors keep the mapping open. PyTorch needs it writable, so it is copy-on-write.
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        if mapping[:2] != b"PK":
            yield _read_old(mapping)
            return
        with zipfile.ZipFile(file) as archive:
            yield _read_zip(archive, memoryview(mapping))


def _read_zip(archive: zipfile.ZipFile, mapped: memoryview) -> Any:
    folder = archive.namelist()[0].partition("/")[0]
    names = set(archive.namelist())

    def read(name: str) -> Any:
        entry = archive.getinfo(f"{folder}/{name}")
        if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise NotWeights("it is compressed in a way that PyTorch can't read either")
        if entry.compress_type == zipfile.ZIP_DEFLATED:
            if entry.file_size // _MAX_RATIO > len(mapped):
                raise ValueError("an entry claims more than it can hold")
            return bytearray(archive.read(entry))
        start = entry.header_offset + 30
        start += sum(struct.unpack("<HH", mapped[start - 4 : start]))
        return mapped[start : start + entry.file_size]

    if f"{folder}/constants.pkl" in names:
        raise NotWeights("a TorchScript program, never loaded: save its state_dict() instead")
    if f"{folder}/byteorder" in names and bytes(read("byteorder")) != b"little":
        raise NotWeights("it is from a big-endian machine: load and save it again with PyTorch")
    pickled = read("data.pkl")
    return _Unpickler(io.BytesIO(pickled), len(pickled), lambda key: read(f"data/{key}")).load()


def _read_old(file: mmap.mmap) -> Any:
    """The format from before PyTorch 1.6: five pickles, and then each storage after its length."""
    places: dict[str, slice] = {}
    mapped = memoryview(file)

    def unpickler() -> _Unpickler:
        return _Unpickler(file, len(file), lambda key: mapped[places[key]])

    try:
        magic = unpickler().load()
    except Exception:
        magic = None
    if magic != _OLD_MAGIC:
        raise NotWeights("not a file of torch.save")
    _version, _system = unpickler().load(), unpickler().load()
    found = (main := unpickler()).load()
    keys, start = unpickler().load(), file.tell()
    for key in keys:
        (count,) = struct.unpack("<Q", mapped[start : start + 8])
        places[key] = slice(
            start + 8, start := start + 8 + count * main.storages[key].dtype.itemsize
        )
    if start > len(mapped):
        raise EOFError("a storage ends beyond the file")
    return found
