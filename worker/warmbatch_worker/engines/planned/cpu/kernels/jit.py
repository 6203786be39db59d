"""How kernels are compiled: by Numba, for this type of processor, once per machine."""

import os
import secrets
import shutil
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import xxhash
from numba.core.caching import UserProvidedCacheLocator
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler

from warmbatch_worker.engines.planned.cpu.kernels import processor  # noqa: F401 (it sets Numba's target)
from warmbatch_worker.engines.planned.step import BLOCK_SIZE

Function = TypeVar("Function", bound=Callable[..., Any])


PREBUILT_FOLDER = Path(sys.prefix, "share", "warmbatch", "kernels")  # An image has kernels here.


def _cache_folder() -> Path:
    # Numba notices a change only in a kernel's own file, not in what it inlines, so name the folder after them all.
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    name = xxhash.xxh3_64_hexdigest(sources + b"%d" % BLOCK_SIZE)
    home = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))  # noqa: PTH111 (never raises)
    folder = Path(numba.config.CACHE_DIR or home / "warmbatch" / "kernels") / name
    with suppress(OSError):  # Numba reads only a cache that it may write to.
        if (PREBUILT_FOLDER / name).is_dir() and not folder.exists():
            draft = shutil.copytree(PREBUILT_FOLDER / name, folder.with_suffix(f".{secrets.token_hex(4)}"))
            Path(draft).rename(folder)
    return folder


CACHE_FOLDER = _cache_folder()


class KernelCacheLocator(UserProvidedCacheLocator):  # type: ignore[misc]
    """Lets all installed copies of the same kernels share a cache, where Numba would keep one for each path."""

    @classmethod
    def get_suitable_cache_subpath(cls, py_file: str) -> str:
        return f"numba-{numba.__version__}"


# With OpenMP, kernels share torch's threads. On macOS a second copy of that library aborts the process instead.
if numba.config.THREADING_LAYER == "default":
    first = ["workqueue", "omp"] if sys.platform == "darwin" else ["omp", "workqueue"]
    numba.config.THREADING_LAYER_PRIORITY = [*first, "tbb"]


def kernel(function: Function) -> Function:
    """Compile a function that Python calls, whose `prange` loop runs on all cores."""
    compiled = numba.njit(parallel=True, nogil=True, error_model="numpy")(function)
    users_folder = numba.config.CACHE_DIR
    numba.config.CACHE_DIR = str(CACHE_FOLDER)
    users_locators = numba.config.CACHE_LOCATOR_CLASSES
    numba.config.CACHE_LOCATOR_CLASSES = f"{__name__}.KernelCacheLocator,InTreeCacheLocator,UserWideCacheLocator"
    with suppress(RuntimeError):  # No folder is writable: compile at every start.
        compiled.enable_caching()
    numba.config.CACHE_DIR = users_folder
    numba.config.CACHE_LOCATOR_CLASSES = users_locators
    return cast(Function, compiled)


class _LinkOnlyLibrary(JITCodeLibrary):  # type: ignore[misc]
    """Holds a helper's code as it was lowered. Numba would optimize and assemble it again at each level of calls."""

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


class _HelperCompiler(Compiler):  # type: ignore[misc]
    def compile_extra(self, function: Callable[..., Any]) -> Any:
        self.state.library = _LinkOnlyLibrary(self.state.targetctx.codegen(), function.__qualname__)
        # The context is this compiler's own copy. Python never calls a helper, so any distinct built-in will do.
        self.state.targetctx.get_executable = lambda *_: object().__sizeof__
        return super().compile_extra(function)


def helper(function: Function) -> Function:
    """Compile a function that only kernels call.

    It allocates nothing, so it skips the reference counts that threads share.
    """
    options = {"_nrt": False, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return cast(Function, numba.njit(error_model="numpy", pipeline_class=_HelperCompiler, **options)(function))


def inline(function: Function) -> Function:
    """Compile a helper that is always inlined, so that its vectors stay in registers."""
    compiled: Any = helper(function)
    compiled.targetoptions["forceinline"] = True
    return cast(Function, compiled)
