"""What the site has besides docs/: the README, the notebooks, and pages from the docstrings."""

import json
import logging
import re
from pathlib import Path

import griffe
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page
from pygments.formatters import HtmlFormatter

ROOT = Path(__file__).resolve().parents[2]
MODULES = ["lazyds", "lazyds.torch", "lazyds.recipes.biggan", "lazyds.recipes.modelforge"]
# Links are written for the repository, where some of their targets lie elsewhere.
MOVED = {
    r"docs/": "",
    r"(\.\./)?README\.md": "index.md",
    r"(\.\./)?CONTRIBUTING\.md": "contributing.md",
    r"\.\./(notebooks/\w+)\.ipynb": r"\1.md",
}


def on_files(files: Files, config: MkDocsConfig) -> Files:
    style = HtmlFormatter().get_style_defs(".highlight")
    made = {
        "index.md": (ROOT / "README.md").read_text("utf-8"),
        "contributing.md": (ROOT / "CONTRIBUTING.md").read_text("utf-8"),
        "notebooks/made_up.py": (ROOT / "notebooks/made_up.py").read_text("utf-8"),
        "site.css": style + (ROOT / "docs/tools/site.css").read_text("utf-8"),
    }
    for path in ROOT.glob("notebooks/*.ipynb"):
        made[f"notebooks/{path.stem}.md"] = notebook_page(path)
    # The source is parsed and not imported, so the site builds without torch.
    package = griffe.load("lazyds", search_paths=[ROOT])
    overview = (ROOT / "docs/api.md").read_text("utf-8")
    for name in MODULES:
        exports = map(str, package.modules_collection[name].exports)
        # The overview's tables have the most used names first, and the errors last.
        ordered = sorted(exports, key=lambda each: overview.find(f"`{each}`"))
        sections = (f"::: {name}.{each}" for each in ordered)
        made[f"reference/{name}.md"] = "\n\n".join([f"# {name}", *sections])
    for name, content in made.items():
        files.append(File.generated(config, name, content=content))
    return files


def on_page_markdown(markdown: str, **_: object) -> str:
    for old, new in MOVED.items():
        markdown = re.sub(rf"\]\({old}", f"]({new}", markdown)
    return markdown


def on_page_content(html: str, page: Page, **_: object) -> None:
    """Fail the build if the parser has missed a signature, which it would leave out in silence."""
    if page.file.src_uri.startswith("reference/"):
        pinned = (ROOT / "tests/signatures.txt").read_text()
        wanted = re.findall(rf"^({re.escape(page.file.name)}\.\w+)\(", pinned, re.MULTILINE)
        signed = r'href="#([\w.]+)"[^>]*>[^<]*</a></h2>\s*<div class="doc-signature'
        for name in set(wanted) - set(re.findall(signed, html)):
            logging.getLogger("mkdocs").warning("The reference has no signature for %s.", name)


def notebook_page(path: Path) -> str:
    """The cells as Markdown, with their stored outputs, which are text and PNGs."""
    parts = []
    for cell in json.loads(path.read_bytes())["cells"]:
        source = "".join(cell["source"])
        parts.append(f"```python\n{source}\n```" if cell["cell_type"] == "code" else source)
        for output in cell.get("outputs", []):
            data = output.get("data") or {"text/plain": output["text"]}
            if "image/png" in data:
                parts.append(f"![The cell's picture](data:image/png;base64,{data['image/png']})")
            else:
                parts.append(f"```text\n{''.join(data['text/plain']).strip()}\n```")
    return "\n\n".join(parts)
