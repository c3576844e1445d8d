"""A Trainer's command under transformers 4.57. `make test-floors` lays that over the main environment."""

import importlib.metadata

from support import LLAMA, ROOT, snap
from warm_launcher import TORCH, serve


def test_the_old_version_is_what_is_installed():
    assert importlib.metadata.version("transformers").startswith("4.57.")


def test_the_trainer_is_checked(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with serve([*TORCH, "transformers.trainer", "transformers.models.llama.modeling_llama"]) as on:

        def trainer(ranks, batch, *flags):
            flags = (
                "--output_dir",
                "out",
                "--report_to",
                "none",
                "--per_device_train_batch_size",
                batch,
                *flags,
            )
            return "--", *on(ranks, ROOT / "tests/scripts/with_trainer.py", *flags)

        for words, code in [
            (["record", "--out", "golden", "--calibrate", "fp32", *trainer(1, 16)], 0),
            (["verify", "golden", *trainer(1, 8, "--gradient_accumulation_steps", 2)], 0),
            (["verify", "golden", *trainer(1, 16, "--weight_decay", 0.5)], 1),
        ]:
            result = snap(*words)
            assert result.code == code, result.output


def test_what_needs_newer_versions_says_so():
    for golden, phrase in (
        (LLAMA, "transformers 5.6 or later"),
        ("hf://acme/goldens/x", "huggingface_hub 1.13 or later"),
    ):
        result = snap("verify", golden)
        assert result.code == 3 and phrase in " ".join(result.output.split()), result.output
