"""Record a golden, from any source: its reference's results, their noise, and what they do not exercise."""

from collections.abc import Callable
from typing import Protocol

from gradsnap.calibrate.calibration import Calibration, Reference
from gradsnap.calibrate.routing_noise import unexercised_experts
from gradsnap.errors import InputError
from gradsnap.golden.manifest import MANIFEST_NAME, dump_manifest
from gradsnap.golden.reader import Reader
from gradsnap.golden.unexercised import unexercised_parameters
from gradsnap.launch import collective


class Recordable(Reference, Protocol):
    def write_reference(self) -> Reader:
        """Run the reference, and write its inputs and results. The manifest is not on disk yet."""

    def noises(self) -> set[str]:
        """Those to measure."""

    def examine(self, reader: Reader, calibration: Calibration) -> None:
        """Complete the manifest with what further trials show, now that there are tolerances."""


def record(source: Recordable, progress: Callable[[str], None]) -> None:
    """Collective. Rank 0 writes."""
    reader = source.write_reference()
    if not any(reader.manifest.tensors[key].norm for key in reader.manifest.keys("grad")):
        raise InputError(
            "Every gradient is zero or absent, so nothing could be checked. Check the loss and the data."
        )
    calibration = Calibration(source, reader, progress)
    noise = calibration.measure(source.noises())
    manifest = collective.on_first(lambda: calibration.table.write(reader.folder, noise))
    reader = Reader(reader.folder, manifest)
    source.examine(reader, calibration)
    manifest.unexercised[:0] = [*unexercised_parameters(manifest), *unexercised_experts(reader)]
    collective.on_first(lambda: (reader.folder / MANIFEST_NAME).write_text(dump_manifest(manifest)))
