"""Every example in the manual runs, and every link in it leads somewhere."""

import os
import re
import subprocess
import sys
import types
from pathlib import Path

import numpy as np
import pytest

from tests.making import write_h5
from tests.sources.images.making import picture, write_tar

ROOT = Path(__file__).parent.parent
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    """The code of a page's blocks, less those that say why they are not run."""
    pattern = rf"(<!-- not run: .+ -->\n+)?^```{language}\n((?s:.*?))^```"
    found = re.findall(pattern, page.read_text("utf-8"), re.MULTILINE)
    return [code for excuse, code in found if not excuse]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The two files that examples may take as given."""
    names = (f"{name}/{n}.jpg" for name in ("cat", "dog", "owl") for n in range(20))
    members = {name: picture(seed, (48, 40), "JPEG") for seed, name in enumerate(names)}
    write_tar(tmp_path / "train.tar", members)
    images = np.random.default_rng(0).integers(0, 256, (200, 3, 16, 16), "u1")
    write_h5(tmp_path / "data.h5", images=images, labels=np.arange(200) % 10)
    monkeypatch.chdir(tmp_path)


@pytest.mark.filterwarnings("ignore::lazyds.LazydsWarning")
@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.stem)
@pytest.mark.slow
def test_python_examples(page, folder, monkeypatch):
    # A dataclass looks its module up.
    module = types.ModuleType("example")
    monkeypatch.setitem(sys.modules, "example", module)
    for code in blocks(page, "python"):
        try:
            exec(compile(code, page.name, "exec"), vars(module))
        except ImportError as error:
            missing = getattr(error.__cause__ or error, "name", None)
            if missing not in ("torch", "torchvision", "timm", "lightning", "accelerate"):
                raise
            pytest.skip(f"the rest of the page needs {missing}")


@pytest.mark.skipif(sys.platform == "win32", reason="needs a POSIX shell")
@pytest.mark.slow
def test_shell_examples(folder):
    (script,) = blocks(ROOT / "docs/cli.md", "sh")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    run = subprocess.run(
        ["sh", "-ec", script], env=os.environ | {"PATH": path}, capture_output=True
    )
    assert run.returncode == 0, run.stderr.decode()
    assert b"option size differs" in run.stdout and b"is sound" in run.stdout


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links(page):
    for target, anchor in re.findall(
        r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")
    ):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
