"""Make the tutorial's pictures and the notebooks' outputs again, by running their code.

Give names, such as `tutorial` or `explore`, to refresh only those.
"""

import base64
import io
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import nbclient
import nbformat
from PIL import Image

ROOT = Path(__file__).resolve().parents[2]


def smaller(png: bytes) -> bytes:
    """The picture with a palette, which takes about a third of the bytes."""
    content = io.BytesIO()
    Image.open(io.BytesIO(png)).convert("RGB").quantize().save(content, "PNG", optimize=True)
    return content.getvalue()


def refresh_tutorial(scratch: Path) -> None:
    page = (ROOT / "docs/tutorial.md").read_text("utf-8")
    script = "\n".join(re.findall(r"^```python\n(.*?)^```", page, re.MULTILINE | re.DOTALL))
    env = os.environ | {"LAZYDS_CACHE": str(scratch / "cache")}
    subprocess.run([sys.executable, "-c", script], cwd=scratch, env=env, check=True)
    for picture in scratch.glob("*.png"):
        (ROOT / "docs/pictures" / picture.name).write_bytes(smaller(picture.read_bytes()))


def refresh_notebook(path: Path, scratch: Path) -> None:
    notebook = nbformat.read(path, 4)
    client = nbclient.NotebookClient(notebook, record_timing=False, coalesce_streams=True)
    client.execute(cwd=path.parent, env=os.environ | {"TMPDIR": str(scratch)})
    notebook.metadata.language_info = {"name": "python"}
    for output in (each for cell in notebook.cells for each in cell.get("outputs", [])):
        data = output.get("data", {})
        # xarray's HTML takes 20 KB for each dataset, and its text says the same.
        data.pop("text/html", None)
        if "image/png" in data:
            png = smaller(base64.b64decode(data["image/png"]))
            data["image/png"] = base64.b64encode(png).decode()
    temporary = re.escape(str(scratch)) + r"/tmp\w+"
    path.write_text(re.sub(temporary, "...", nbformat.writes(notebook)) + "\n", "utf-8")


def main(names: list[str]) -> None:
    for name in names or ["tutorial", *(each.stem for each in ROOT.glob("notebooks/*.ipynb"))]:
        with tempfile.TemporaryDirectory() as scratch:
            if name == "tutorial":
                refresh_tutorial(Path(scratch))
            else:
                refresh_notebook(ROOT / f"notebooks/{name}.ipynb", Path(scratch))


if __name__ == "__main__":
    main(sys.argv[1:])
