"""Each public function and class has an example in its docstring, which runs in an empty folder."""

import doctest
import importlib
import importlib.util

import pytest

HAS_TORCH = importlib.util.find_spec("torch") is not None
MODULES = ["lazyds", "lazyds.recipes.biggan", "lazyds.recipes.modelforge"]
PUBLIC = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in map(importlib.import_module, MODULES + ["lazyds.torch"] * HAS_TORCH)
    for name in module.__all__
    if callable(getattr(module, name))
}
NEED_TORCH = {"lazyds.moments", "lazyds.recipes.biggan.dataset"}


@pytest.mark.parametrize("name", PUBLIC)
def test_the_example_runs(name, tmp_path, monkeypatch):
    text = PUBLIC[name].__doc__ or ""
    test = doctest.DocTestParser().get_doctest(text, {"__name__": "__main__"}, name, None, 0)
    # The site takes only this heading for one of code.
    assert "Examples:" in text and test.examples, f"Give {name} a section `Examples:`."
    if name in NEED_TORCH and not HAS_TORCH:
        pytest.skip("needs torch")
    monkeypatch.chdir(tmp_path)
    report = []
    runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS)
    assert not runner.run(test, out=report.append).failed, "".join(report)
