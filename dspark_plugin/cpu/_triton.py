"""Running an engine's Triton kernels in Triton's interpreter."""

import ast
import copy
import functools
import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import Any


@functools.cache
def prepare_interpreter() -> None:
    """Close the gaps between the interpreter and what the engines' kernels use."""
    import numpy as np
    import triton.language as tl
    from triton.language.extra import libdevice
    from triton.runtime import autotuner, interpreter
    from triton.runtime.jit import JITFunction

    from dspark_plugin.cpu._graph import kernel

    _prepare_narrow_floats()

    def elementwise(function: Any) -> Any:
        return lambda x: tl.tensor(interpreter.TensorHandle(function(x.handle.data), x.handle.dtype), x.type)

    # In the interpreter these are stubs that return None.
    libdevice.log1p, libdevice.tanh = elementwise(np.log1p), elementwise(np.tanh)

    # A comparison of two scalars is given their type, and would then be refused as a mask.
    splat = interpreter.InterpreterBuilder.create_splat

    def splat_masks_as_masks(builder: Any, shape: Any, scalar: Any) -> Any:
        is_mask = scalar.data.dtype == np.bool_
        return splat(builder, shape, interpreter.TensorHandle(scalar.data, tl.int1) if is_mask else scalar)

    interpreter.InterpreterBuilder.create_splat = splat_masks_as_masks

    # A reduction by a kernel's own function calls it for each element, which over a vocabulary takes seconds. Such a
    # function must be associative, so all neighbouring pairs can be combined in one call.
    reduce_in_order = interpreter.ReduceOps.generic_reduce

    def reduce_in_pairs(reduction: Any, blocks: Any) -> Any:
        while blocks[0].handle.data.ndim == 1 and len(blocks[0].handle.data) % 2 == 0:
            halves = (reduction.to_tensor(each.handle.data[at::2], each.dtype) for at in (0, 1) for each in blocks)
            combined = reduction.combine_fn.fn(*halves)
            blocks = combined if isinstance(combined, tuple) else (combined,)
        return reduce_in_order(reduction, blocks)

    interpreter.ReduceOps.generic_reduce = reduce_in_pairs

    # A loop's counter is a Python integer here, which cannot be cast. An assignment makes it a tensor.
    def visit_loop(transformer: Any, loop: ast.For) -> Any:
        if f"{(counter := ast.unparse(loop.target))}.to(" in ast.unparse(loop):
            loop.body.insert(0, ast.copy_location(ast.parse(f"{counter} = {counter}").body[0], loop))
        return transformer.generic_visit(loop)

    interpreter.ASTTransformer.visit_For = visit_loop

    # There is no device on which to time a kernel's settings, and each of them is right.
    prune = autotuner.Autotuner.prune_configs
    autotuner.Autotuner.prune_configs = lambda tuner, arguments: prune(tuner, arguments)[:1]

    # It builds its table of types anew for every operation.
    numpy_type = interpreter._get_np_dtype
    by_name = functools.cache(lambda name: numpy_type(tl.dtype(name)))
    interpreter._get_np_dtype = lambda dtype: by_name(dtype.name) if type(dtype) is tl.dtype else numpy_type(dtype)

    # Only in debug mode does that check report anything, but it is always worked out.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)

    # The interpreter patches the language's own names, and misses a module's alias such as `exp = tl.exp`.
    @functools.cache
    def follow_aliases(fn: Any) -> None:
        for alias, function in fn.__globals__.items():
            if inspect.isfunction(function) and tl.core.is_builtin(function) and hasattr(tl, function.__name__):
                fn.__globals__[alias] = lambda *args, name=function.__name__, **kwargs: vars(tl)[name](*args, **kwargs)

    # A nested call patches the language again, which takes longer than most kernels. A module needs
    # it once for each launch.
    patch_language, launch = interpreter._patch_lang, interpreter.GridExecutor.__call__
    patched_modules: set[str] = set()

    @kernel
    def launch_afresh(executor: Any, *args: Any, **kwargs: Any) -> Any:
        patched_modules.clear()
        follow_aliases(executor.fn)
        if callable(grid := executor.grid):  # one that writes to its arguments would change the kernel's here alone
            executor = copy.copy(executor)
            executor.grid = lambda arguments: grid(dict(arguments))
        with np.errstate(all="ignore"):  # masked lanes compute on infinities
            return launch(executor, *args, **kwargs)

    def call_nested(function: Any, *args: Any, **kwargs: Any) -> Any:
        if function.fn.__module__ not in patched_modules:
            patched_modules.add(function.fn.__module__)
            patch_language(function.fn)
        return interpreted(function.fn)(*args, **kwargs)

    @functools.cache
    def interpreted(fn: Any) -> Any:
        follow_aliases(fn)
        return interpreter.InterpretedFunction(fn).rewrite()

    interpreter.GridExecutor.__call__ = launch_afresh
    interpreter.InterpretedFunction.__call__ = call_nested
    # If the user's program imported Triton first, its own helpers (`tl.max`, ...) are compiled functions.
    JITFunction.__call__ = call_nested


def _prepare_narrow_floats() -> None:
    """The interpreter keeps floats of 8 bits and bfloat16 as integers. It rounds them wrongly, and multiplies bits."""
    import numpy as np
    import torch
    import triton.language as tl
    from triton.runtime import interpreter

    types = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16, "fp8e4nv": torch.float8_e4m3fn}
    builder, dot = interpreter.InterpreterBuilder, interpreter.InterpreterBuilder.create_dot

    def convert(data: Any, source: Any, result: Any, rounding: Any) -> Any:
        numbers = torch.from_numpy(np.array(data).reshape(-1)).view(types[source.name])
        return numbers.to(types[result.name]).view(torch.uint8).numpy().view(f"u{result.itemsize}").reshape(data.shape)

    def dot_as_floats(self: Any, first: Any, second: Any, *rest: Any) -> Any:
        factors = (self.cast_impl(each, tl.float32) if each.dtype.is_bf16() else each for each in (first, second))
        return dot(self, *factors, *rest)

    interpreter._convert_float, builder.create_dot = convert, dot_as_floats


def without_assertions(function: Callable[..., Any]) -> Callable[..., Any]:
    """For the launcher of a kernel that refuses float32, which a GPU's tiles have no room for.

    It is the type in which the CPU back ends compute.
    """
    function = inspect.unwrap(function)
    code = compile(inspect.getsource(function), inspect.getfile(function), "exec", optimize=1)
    defined: dict[str, Any] = {}
    exec(code, function.__globals__, defined)
    return defined[function.__name__]
