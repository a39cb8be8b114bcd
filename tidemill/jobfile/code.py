"""Find the executor that a step names, among plugins and the job's own modules."""

import ast
import importlib
import inspect
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial, update_wrapper
from pathlib import Path
from typing import Any, ClassVar, NoReturn

from pydantic import create_model

from tidemill import plugins
from tidemill.model.errors import JobError, unknown
from tidemill.model.executor import Executor
from tidemill.model.spec import Options

_lock = threading.RLock()
_imported: dict[str, tuple[Path, str]] = {}


class _Inert(Executor):
    @staticmethod
    def execute(*inputs: Any, **params: Any) -> NoReturn:
        raise JobError("this job was loaded without its code")


class Code:
    """The modules beside one job file."""

    def __init__(self, folder: Path, is_outline: bool = False) -> None:
        """For an outline they are only read, and something inert stands in for what they define."""
        self._folder, self.is_outline = folder.resolve(), is_outline
        self.texts: dict[str, str] = {}
        """The source of each one that the steps name, or that those import."""
        self.trees: dict[str, ast.Module] = {}
        self._named: dict[str, list[str]] = {}
        """What the imports of each one name."""
        self.paths: list[Path] = []
        self.imports: set[str] = set()
        """The top-level names of all other modules that are named or imported."""

    def executor(self, use: str) -> type[Executor]:
        is_plugin = ":" not in use
        return as_executor(self.plugin("executor", use) if is_plugin else self._named_by(use))

    def function(self, use: str) -> Callable[..., Any]:
        found = self._named_by(use, "function") if ":" in use else None
        if not callable(found) or inspect.isclass(found):
            raise JobError(f"{use!r} is not a function, named as MODULE:NAME")
        if inspect.iscoroutinefunction(found) or inspect.isgeneratorfunction(found):
            raise JobError(f"{use} must return its result, and neither yield nor be async")
        return found  # type: ignore[no-any-return]

    def _named_by(self, use: str, kind: str = "executor") -> Any:
        module_name, _, name = use.partition(":")
        if self.is_outline:
            with suppress(SyntaxError, ValueError):
                self._collect(module_name)
            return _Inert if kind == "executor" else _Inert.execute
        module = self._import(module_name)
        if not hasattr(module, name):
            own = [n for n, v in vars(module).items() if inspect.getmodule(v) is module]
            raise JobError(unknown(f"{kind} in {module_name}", name, own))
        return getattr(module, name)

    def plugin(self, kind: str, name: str) -> Any:
        """Load a plugin, and note that tasks on other machines need its package."""
        loaded = plugins.load(kind, name)
        self.imports.add(plugins.installed(kind)[name].module.partition(".")[0])
        return loaded

    def imported_by(self, module: str) -> set[str]:
        """Name all that importing a module imports. That is itself only in a cycle."""
        found: set[str] = set()
        todo = [module.rpartition(".")[0], *self._named.get(module, ())]
        while todo:
            if (name := todo.pop()) and name not in found:
                found.add(name)
                todo += name.rpartition(".")[0], *self._named.get(name, ())
        return found

    def _import(self, name: str) -> Any:
        with _lock:
            # Bytecode is trusted by size and whole second, which a quick edit can keep.
            caching, sys.dont_write_bytecode = sys.dont_write_bytecode, True
            try:
                self._collect(name)
                self._forget_others()
                return importlib.import_module(name)
            except Exception as error:
                if isinstance(error, ModuleNotFoundError) and error.name == name:
                    own = (path.stem for path in self._folder.glob("*.py"))
                    raise JobError(unknown("module", name, own)) from None
                raise JobError(f"cannot import {name}: {type(error).__name__}: {error}") from error
            finally:
                sys.dont_write_bytecode = caching

    def _collect(self, name: str) -> None:
        if name in self.texts or not name:
            return
        self._collect(name.rpartition(".")[0])
        base = self._folder.joinpath(*name.split("."))
        for path, package in (base / "__init__.py", name), (base.with_suffix(".py"), None):
            if path.is_file():
                if name in sys.stdlib_module_names:
                    raise ValueError(f"{path.name} has the name of a standard module; rename it")
                text = path.read_text(encoding="utf-8-sig")
                tree = ast.parse(text, path.name)
                self.texts[name], self.trees[name] = text, tree
                self.paths.append(path)
                self._named[name] = list(_imports(tree, package or name.rpartition(".")[0]))
                for imported in self._named[name]:
                    self._collect(imported)
                return
        if "." not in name and not base.is_dir():
            self.imports.add(name)

    def _forget_others(self) -> None:
        """Two jobs in one process may each have a `steps`, and one job may have been edited."""
        if sys.path[:1] != [str(self._folder)]:
            sys.path[:] = [str(self._folder), *(p for p in sys.path if p != str(self._folder))]
        ours = {name: (self._folder, text) for name, text in self.texts.items()}
        if any(_imported.get(name) != ours[name] or self._is_foreign(name) for name in ours):
            for name in ours:
                while name:  # a folder with no __init__.py holds on to its modules too
                    sys.modules.pop(name, None)
                    name = name.rpartition(".")[0]
            _imported.update(ours)
            importlib.invalidate_caches()

    def _is_foreign(self, name: str) -> bool:
        file = getattr(sys.modules.get(name), "__file__", None)
        return file is not None and not Path(file).is_relative_to(self._folder)


def forget_modules() -> None:
    """Have the next job import its modules afresh, as a new process would."""
    with _lock:
        _imported.clear()


def _imports(tree: ast.AST, package: str) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            above = package.rsplit(".", node.level - 1)[0] if node.level else ""
            module = ".".join(filter(None, (above, node.module)))
            yield from (f"{module}.{alias.name}".lstrip(".") for alias in node.names)


def as_executor(target: Any) -> type[Executor]:
    """Return an Executor class as it is, and wrap a function in one."""
    if not inspect.isclass(target):
        if not callable(target):
            raise JobError(f"{target!r} is neither a function nor an Executor")
        return _wrap(target)
    if not issubclass(target, Executor) or not hasattr(target, "execute"):
        raise JobError(f"{target.__name__} must subclass tidemill.Executor and define execute")
    return target


def _wrap(function: Callable[..., Any]) -> type[Executor]:
    """The function's keyword-only parameters are the step's options."""
    options: dict[str, Any] = {
        name: (Any, ... if parameter.default is parameter.empty else parameter.default)
        for name, parameter in inspect.signature(function).parameters.items()
        if parameter.kind is parameter.KEYWORD_ONLY
    }

    class Function(Executor):
        Params: ClassVar[Any] = create_model("Params", __base__=Options, **options)
        execute = staticmethod(function)

        def init(self, params: dict[str, Any]) -> None:
            if params:
                self.execute = update_wrapper(partial(function, **params), function)

    return Function
