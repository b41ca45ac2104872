"""Declaring, checking and applying an adapter's hooks into an engine."""

import functools
import importlib
import inspect
import json
import pkgutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Hook:
    """One thing in the engine that an adapter relies on."""

    target: str
    """`module:name` or `module:Class.name`."""
    needs: str = ""
    """Space-separated: for a function, its leading parameters after `self`; for a class, its attributes.

    Where releases differ in a function's parameters, a bar parts the lists that are understood. A function with no
    wrapper is one that the adapter calls or overrides, so its list must hold every parameter that has no default.
    """
    wrapper: str | None = None
    """`module:function`, called with the original and then the original's arguments."""

    def mismatch(self) -> str | None:
        """How the installed engine differs from what is declared here, if it does."""
        try:
            found = pkgutil.resolve_name(self.target)
            wrapper = pkgutil.resolve_name(self.wrapper) if self.wrapper else None
        except Exception as error:
            return f"{self.target} cannot be used ({type(error).__name__}: {error})"
        if inspect.isclass(found):
            missing = sorted(set(self.needs.split()) - _attributes(found))
            return f"{self.target} has no {', '.join(missing)}" if missing else None
        if isinstance(found, property):
            return None
        if not callable(found):
            return f"{self.target} is not a function"
        signature = inspect.signature(found)
        parameters = [name for name in signature.parameters if name != "self"]
        understood = [each.split() for each in self.needs.split("|")]
        if not (fitting := [each for each in understood if parameters[: len(each)] == each]):
            return f"{self.target} takes ({', '.join(parameters)}), not ({', '.join(understood[0])}, ...)"
        if wrapper:
            unknown = _not_taken_by(wrapper, found)
        else:
            known = {"self", *max(fitting, key=len)}
            unknown = [each.name for each in _named(signature) if each.default is each.empty and each.name not in known]
        return f"{self.target} also takes {', '.join(unknown)}" if unknown else None

    def apply(self) -> None:
        if self.wrapper is None:
            return
        module, _, path = self.target.partition(":")
        owner_path, _, name = path.rpartition(".")
        owner = pkgutil.resolve_name(f"{module}:{owner_path}")
        found, wrapper = inspect.getattr_static(owner, name), pkgutil.resolve_name(self.wrapper)
        if isinstance(found, classmethod | staticmethod):
            setattr(owner, name, type(found)(_wrap(found.__func__, wrapper)))
        elif isinstance(found, property) and found.fget:
            setattr(owner, name, found.getter(_wrap(found.fget, wrapper)))
        else:
            setattr(owner, name, _wrap(found, wrapper))


def hook(target: str, needs: str = "") -> Callable[[Function], Function]:
    """Declares the function as a wrapper of that target. `hooks_in` finds it, and only `install` applies it."""

    def declare(wrapper: Function) -> Function:
        declared = Hook(target, needs, f"{wrapper.__module__}:{wrapper.__name__}")
        vars(wrapper).setdefault("hooks", []).append(declared)
        return wrapper

    return declare


def overrides(base: str, **methods: str) -> tuple[Hook, ...]:
    """What a subclass relies on: each method that it overrides, with that method's leading parameters."""
    return tuple(Hook(f"{base}.{name}", needs) for name, needs in methods.items())


def hooks_in(*modules: str) -> list[Hook]:
    """Those that the modules declare, and for a package those of every module in it.

    A module declares its wrappers with `hook`, and lists all else that it uses of the engine as `RELIES_ON`.
    """
    hooks: list[Hook] = []
    for name in modules:
        try:
            module = importlib.import_module(name)
        except Exception:
            hooks.append(Hook(f"{name}:"))  # its mismatch names the error
            continue
        hooks += vars(module).get("RELIES_ON", ())
        for function in filter(inspect.isfunction, vars(module).values()):
            hooks += [each for each in vars(function).get("hooks", ()) if function.__module__ == name]
        inside = pkgutil.iter_modules(getattr(module, "__path__", ()), f"{name}.")
        hooks += hooks_in(*(each.name for each in inside))
    return hooks


def install(hooks: Sequence[Hook]) -> list[str]:
    """Apply every hook, or none. Returns the mismatches that prevented it."""
    mismatches = [mismatch for hook in hooks if (mismatch := hook.mismatch())]
    if not mismatches:
        for hook in hooks:
            hook.apply()
    return mismatches


def print_fit(hooks: Sequence[Hook], supported_versions: str) -> None:
    mismatches = [mismatch for hook in hooks if (mismatch := hook.mismatch())]
    print("\n" + json.dumps({"hooks": len(hooks), "mismatches": mismatches, "supported": supported_versions}))


@contextmanager
def swapped(owner: object, name: str, value: object) -> Iterator[None]:
    """Give an existing attribute another value for the length of one call into the engine."""
    before, its_own = getattr(owner, name), name in getattr(owner, "__dict__", (name,))
    setattr(owner, name, value)
    try:
        yield
    finally:
        if its_own or name not in vars(owner):
            setattr(owner, name, before)
        else:  # it came from the class, and a copy on the instance would hide any later change there
            delattr(owner, name)


def _wrap(original: Callable[..., Any], wrapper: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def hooked(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    for name in ("cache_clear", "cache_info"):  # `wraps` drops these from a cached function
        if hasattr(original, name):
            setattr(hooked, name, getattr(original, name))
    return hooked


def _named(signature: inspect.Signature) -> list[inspect.Parameter]:
    return [each for each in signature.parameters.values() if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]


def _not_taken_by(wrapper: Callable[..., Any], original: Callable[..., Any]) -> list[str]:
    """The parameters that the engine may pass and the wrapper has no place for. One with a default counts too."""
    own = inspect.signature(wrapper)
    if len(_named(own)) < len(own.parameters):  # it passes on whatever else it is given
        return []
    places = len(own.parameters) - 1 - inspect.ismethod(original)  # less those for the original, and for a class
    return [each.name for each in _named(inspect.signature(original))[places:]]


def _attributes(cls: type) -> set[str]:
    """Class attributes, declared fields, and the names that its methods mention."""
    names = set(dir(cls))
    for base in cls.__mro__:
        names.update(inspect.get_annotations(base))
        for method in filter(inspect.isfunction, vars(base).values()):
            names.update(getattr(getattr(inspect.unwrap(method), "__code__", None), "co_names", ()))
    return names
