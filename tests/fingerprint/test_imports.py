"""What code fills in as it runs does not make a worker out of date."""

import importlib
import os
import sys

import pytest

from lazyds.fingerprint.imports import differences, imports_of

MODULE = """
_MODEL, _MODELS = None, {}

def in_a_global(x):
    global _MODEL
    if _MODEL is None:
        _MODEL = lambda x: x * FACTOR
    return _MODEL(x)

def in_a_dict(x):
    return _MODELS.setdefault("one", lambda x: x * FACTOR)(x)

class Lazy:
    model = None
    def __call__(self, x):
        self.model = self.model or (lambda x: x * FACTOR)
        return self.model(x)

LAZY = Lazy()

def in_an_object(x):
    return LAZY(x)
"""


@pytest.mark.parametrize("name", ["in_a_global", "in_a_dict", "in_an_object"])
def test_a_model_that_is_made_on_first_use(tmp_path, monkeypatch, name):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def load(factor):
        (tmp_path / "first_use.py").write_text(MODULE.replace("FACTOR", factor))
        os.utime(tmp_path / "first_use.py", (0, 0))
        sys.modules.pop("first_use", None)
        importlib.invalidate_caches()
        return getattr(importlib.import_module("first_use"), name)

    function = load("2")
    unused = imports_of(function)
    function(1)
    used = imports_of(function)
    assert not any(differences(unused).values())
    load("2")
    assert not any(differences(used).values())
    load("3")
    assert any(differences(unused).values()) and any(differences(used).values())
