"""The file in a cache's folder that names its published build."""

import json
import re

from lazyds.storage.store import AccessDeniedError, Store

POINTER = "current.json"
BUILD_ID = re.compile(r"\d{8}T\d{6}-[0-9a-f]{8}")


def read_pointer(folder: Store) -> str | None:
    """The id of the published build. A pointer that makes no sense counts as none."""
    try:
        build = json.loads(folder.read(POINTER))["build"]
        return str(build) if BUILD_ID.fullmatch(build) else None
    except (FileNotFoundError, AccessDeniedError, KeyError, TypeError, ValueError):
        return None
