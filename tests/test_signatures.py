"""Programs written against a release must keep working, so every public signature is pinned."""

import importlib
import importlib.util
import inspect
from pathlib import Path

import lazyds
from lazyds import cli

PINNED = (Path(__file__).parent / "signatures.txt").read_text().splitlines()
HAS_TORCH = importlib.util.find_spec("torch") is not None


def shape(function):
    """A signature without its annotations, which may be reworded."""
    signature = inspect.signature(function)
    parameters = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
    return str(signature.replace(parameters=parameters, return_annotation=signature.empty))


def describe(path, value):
    if inspect.isclass(value) and issubclass(value, BaseException):
        yield f"{path} < {', '.join(base.__name__ for base in value.__bases__)}"
    elif not callable(value):
        yield path
    else:
        yield path + ("" if value is lazyds.Source else shape(value))
        for name, member in vars(value).items() if inspect.isclass(value) else ():
            if not name.startswith("_") and (inspect.isroutine(member) or type(member) is property):
                yield from describe(f"{path}.{name}", getattr(value, name))


def current():
    modules = ["lazyds", "lazyds.recipes.biggan", "lazyds.recipes.modelforge"]
    for module in map(importlib.import_module, modules + ["lazyds.torch"] * HAS_TORCH):
        for name in module.__all__:
            yield from describe(f"{module.__name__}.{name}", getattr(module, name))
    (commands,) = (action for action in cli.make_parser()._actions if action.choices)
    for name, command in commands.choices.items():
        flags = (flag for each in command._actions for flag in each.option_strings or [each.dest])
        yield f"$ lazyds {name} {' '.join(sorted(flags))}"


def test_the_public_signatures_are_those_pinned():
    expected = [line for line in PINNED if HAS_TORCH or not line.startswith("lazyds.torch")]
    assert sorted(current()) == sorted(expected)
