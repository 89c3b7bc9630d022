"""Programs written against a release must keep working, so every public signature is pinned.

Lines are only ever added to signatures.txt. When a signature grows, its old line stays.
"""

import ast
import importlib
import importlib.util
import inspect
from pathlib import Path

import pytest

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


def parse(line):
    """What a line is about, what callers rely on in order, and what they rely on by name.

    Each named thing maps to its default, or to `None` if callers must give it.
    """
    if line.startswith("$"):
        words = line.split()
        flags = {word: "" for word in words[3:] if word.startswith("-")}
        return " ".join(words[:3]), [(word, None) for word in words[3:] if word not in flags], flags
    if " < " in line:
        name, bases = line.split(" < ")
        return name, [], dict.fromkeys(bases.split(", "), "")
    name, _, rest = line.replace("<factory>", "factory").partition("(")
    given = ast.parse(f"def f({rest or ')'}: ...").body[0].args
    defaults = [None] * (len(given.args) - len(given.defaults)) + given.defaults
    ordered, named = (
        [(each.arg, default and ast.unparse(default)) for each, default in zip(*pair, strict=True)]
        for pair in ((given.args, defaults), (given.kwonlyargs, given.kw_defaults))
    )
    stars = {star: "" for star, has in (("*", given.vararg), ("**", given.kwarg)) if has}
    return name, ordered, dict(named) | stars


def only_adds(old, new):
    (_, was_ordered, was_named), (_, ordered, named) = parse(old), parse(new)
    added = [*ordered[len(was_ordered) :], *(named.items() - was_named.items())]
    kept = ordered[: len(was_ordered)] == was_ordered and was_named.items() <= named.items()
    return kept and all(default is not None for _, default in added)


def test_every_pinned_signature_still_holds():
    now = {parse(line)[0]: line for line in current()}
    for line in PINNED:
        if HAS_TORCH or not line.startswith("lazyds.torch"):
            assert only_adds(line, now[parse(line)[0]]), line


def test_every_public_signature_is_pinned():
    assert [line for line in current() if line not in PINNED] == []


@pytest.mark.parametrize(
    ("new", "allowed"),
    [
        ("f(a, b=1, d=3, *, e=4, c=2)", True),
        ("f(a, b=1)", False),
        ("f(a, b=1, *, c=3)", False),
        ("f(a, d=3, b=1, *, c=2)", False),
        ("f(z, b=1, *, c=2)", False),
        ("f(a, *, b=1, c=2)", False),
        ("f(a, b=1, *, c=2, d)", False),
    ],
)
def test_only_additions_are_allowed(new, allowed):
    assert only_adds("f(a, b=1, *, c=2)", new) is allowed
    assert not only_adds("$ lazyds ls --json -q", "$ lazyds ls --json")
    assert not only_adds("E < A, B", "E < A")
