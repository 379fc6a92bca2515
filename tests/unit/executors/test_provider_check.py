from onnxd.config import load_config
from onnxd.executors import providers


def test_a_check_that_hangs_says_that_it_timed_out(tmp_path, monkeypatch):
    python = tmp_path / "python"
    python.write_text("#!/bin/sh\nexec sleep 600\n")
    python.chmod(0o755)
    config = tmp_path / "config.toml"
    config.write_text(f'[security]\ncode = "trust"\n[providers.cpu]\npython = "{python}"')
    monkeypatch.setattr(providers, "_CHECK_TIMEOUT_SECONDS", 0.1)

    failure = providers.survey_aside(load_config(config))["cpu"]

    assert (failure.kind, failure.message) == ("timeout", "its check timed out after 0.1 s")
    assert "limits." not in failure.hint  # No setting changes this timeout.
