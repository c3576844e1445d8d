"""snap te-layers"""

from pathlib import Path
from typing import Any

import click

from gradsnap.cli.options import PATH, report_options, take_report_files

_MATRIX_LAYERS = ("linear", "layer_norm_linear", "layer_norm_mlp", "transformer_layer")
_NORMS = ("layer_norm", "rms_norm")


@click.command("te-layers")
@click.option("--nproc", default="1", metavar="N,..", help="Tensor-parallel ranks: 1, 2, 4 or 8. Default: 1.")
@click.option("--dtype", default="fp32,bf16,fp8", metavar="D,..", help="Default: fp32,bf16,fp8.")
@click.option("--fp8-recipe", default="current", metavar="R,..", help="Default: current.")
@click.option("--goldens", type=PATH, metavar="DIR", help="Where to keep them. Default: a cache.")
@report_options
def te_layers(nproc: str, dtype: str, fp8_recipe: str, goldens: Path | None, **options: Any) -> int:
    """Check Transformer Engine's layers against plain PyTorch. Prints only what does not pass.

    Column and row parallel, with and without sequence parallelism, bias and main_grad.
    """
    from gradsnap.api.recording import record_golden
    from gradsnap.api.settings import Matrix, Observer, Settings
    from gradsnap.api.verifying import verify_matrices
    from gradsnap.environment import cache_folder, package_version
    from gradsnap.launch.launcher import launcher
    from gradsnap.launch.protocol import Job, Ranks
    from gradsnap.reports.output import Output
    from gradsnap.sources.builtin.recording.request import Request

    folder = goldens or cache_folder() / f"te-layers-{package_version('gradsnap')}"
    shared = {"strategy": "tp,sp", "nproc": nproc, "dtype": dtype, "fp8_recipe": fp8_recipe, "device": "cuda"}
    with Output(take_report_files(options)) as output:
        with launcher() as ranks:  # before recording anything
            device = "cuda" if ranks.gpu_count() else "cpu"
            ranks.run(
                Job(Ranks(1, device), "gradsnap.sources.builtin.backends.te.runtime:require", (device,)),
                print,
            )
        matrices = []
        for name in (*_NORMS, *(layer + bias for layer in _MATRIX_LAYERS for bias in ("", "_no_bias"))):
            case = f"gradsnap.sources.builtin.backends.te.twins:{name}"
            if not (folder / name).exists():
                record_golden(Request(case=case, device="cpu"), folder / name, False, output.progress)
            for split in ("column", "row") if name.startswith("linear") else ("column",):
                for suffix, accumulate in (("", 1), ("_main_grad", 2))[: 1 if name in _NORMS else 2]:
                    backend = f"gradsnap.sources.builtin.backends.te.modules:{split}{suffix}"
                    own = {"case": case, "backend": backend, "accumulate": accumulate}
                    matrices.append(Matrix(str(folder / name), shared | own))
        observer = Observer(
            on_start=output.progress, on_report=lambda r: None if r.passed else output.report(r)
        )
        return output.finish(verify_matrices(matrices, Settings(), observer))
