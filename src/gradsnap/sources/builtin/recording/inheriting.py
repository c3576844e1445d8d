"""What a golden that is recorded from another takes over from it. Imports no torch."""

import dataclasses
from typing import Any

from gradsnap.golden.manifest import Manifest
from gradsnap.hub.locate import locate
from gradsnap.sources.builtin.recording.request import Request


def inherit(request: Request) -> Request:
    """With the old golden's choices, wherever the request makes none."""
    if request.from_golden is None:
        return request
    _, old = locate(request.from_golden)
    sketch = old.sketched if request.sketch is None else request.sketch
    # A sketched golden is meant to stay small.
    links = request.link_weights or (sketch and old.links_weights)
    return dataclasses.replace(
        request, calibrate=request.calibrate or calibrated(old), sketch=sketch, link_weights=links
    )


def calibrated(manifest: Manifest) -> list[str] | None:
    """The `--calibrate` that gives its noise. If a dtype was tried in vain, all are tried again."""
    if manifest.lacks_noise:
        return None
    return [name for name in manifest.noise if "@" not in name]


def provenance(request: Request) -> dict[str, Any]:
    """The fields of `reference` that tell where the old golden's inputs came from."""
    if request.from_golden is None:
        return {}
    old = locate(request.from_golden)[1].reference
    return {"data": old.get("data"), "overrides": (old.get("overrides") or {}) | request.overrides}
