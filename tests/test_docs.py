"""Every example in the manual runs, and every link in it leads somewhere."""

import re
import shlex
import shutil
import subprocess
import sys
import types
from pathlib import Path

import numpy as np
import pytest

from lazyds.cli import main
from tests.making import write_h5
from tests.sources.images.making import picture, write_tar

ROOT = Path(__file__).parent.parent
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
# A newcomer runs these two before having any file.
README, TUTORIAL = ROOT / "README.md", ROOT / "docs/tutorial.md"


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


def run_examples(page, monkeypatch):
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
    return module


@pytest.mark.filterwarnings("ignore::lazyds.LazydsWarning")
@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if blocks(page, "python") and page not in (README, TUTORIAL)],
    ids=lambda page: page.stem,
)
@pytest.mark.slow
def test_python_examples(page, folder, monkeypatch):
    run_examples(page, monkeypatch)


@pytest.mark.slow
def test_the_readme_runs_in_an_empty_folder(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    run_examples(README, monkeypatch)
    assert capsys.readouterr().out.startswith("torch.Size([256, 28, 28]) torch.Size([256])\n")


@pytest.mark.slow
def test_the_tutorial_runs_in_an_empty_folder(tmp_path, monkeypatch, capsys):
    torch = pytest.importorskip("torch")
    monkeypatch.chdir(tmp_path)
    # Torch's threads spin while they wait for a core that another test has.
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        assert run_examples(TUTORIAL, monkeypatch).accuracy > 0.95
    finally:
        torch.set_num_threads(threads)
    assert capsys.readouterr().out.startswith("".join(blocks(TUTORIAL, "text")))
    shown = re.findall(r"\(pictures/(.+)\)", TUTORIAL.read_text("utf-8"))
    assert sorted(shown) == sorted(path.name for path in tmp_path.glob("*.png"))


@pytest.mark.slow
def test_shell_examples(folder, capsys):
    def output(line):
        line = re.sub(r"\$\((.+)\)", lambda inner: output(inner[1]).strip(), line)
        program, *arguments = shlex.split(line)
        assert program == "lazyds" and main(arguments) == 0, line
        return capsys.readouterr().out

    (script,) = blocks(ROOT / "docs/cli.md", "sh")
    # A process for each line would spend its time on imports, so only the last line gets one.
    *lines, last = script.splitlines()
    text = "".join(map(output, lines))
    assert "option size differs" in text and "is sound" in text
    installed = shutil.which("lazyds", path=Path(sys.executable).parent)
    subprocess.run([installed, *shlex.split(last)[1:]], check=True)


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


def test_the_readme_lists_every_page():
    text = README.read_text("utf-8")
    assert [page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name}" not in text] == []


def test_the_reference_lists_every_public_name():
    pinned = (ROOT / "tests/signatures.txt").read_text()
    names = re.findall(r"^lazyds\.(?:torch\.|recipes\.\w+\.)?(\w+)", pinned, re.MULTILINE)
    text = (ROOT / "docs/api.md").read_text("utf-8")
    assert {name for name in names if f"`{name}`" not in text} == set()
