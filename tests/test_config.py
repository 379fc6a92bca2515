import subprocess
import sys

import pytest

from onnxd.config import Config, ConfigError, load_config, load_options
from sites import ROOT


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("[inbox]\nsetle_seconds = 1", 'did you mean "inbox.settle_seconds"'),
        ('effort = "quick"', 'did you mean "model.effort"'),
        ("[providers.cuda]\nrequire = true", 'did you mean "providers.cuda.required"'),
        ("[providers.gpu]", 'unknown provider "gpu"'),
        ('[security]\ncode = "yes"', "security.code"),
        ("[model.accuracy]\nmin_agreement = 99", "model.accuracy.min_agreement"),
        ('[paths]\noutbox = "inbox/out"', "inside paths.inbox"),
        ("[inbox", "not valid TOML"),
    ],
)
def test_a_wrong_file_is_named_with_its_key(tmp_path, text, words):
    (path := tmp_path / "config.toml").write_text(text)
    with pytest.raises(ConfigError) as raised:
        load_config(path)
    assert words in str(raised.value) and str(path) in str(raised.value)


def test_a_wrong_file_stops_the_start(site):
    site.configure(more="efort = 1")
    outcome = site.run_once()
    assert outcome.returncode == 2 and not site.state.exists()
    assert "model.efort" in outcome.stderr and "Traceback" not in outcome.stderr


def test_init_writes_the_defaults_and_keeps_an_existing_file(tmp_path):
    command = [sys.executable, "-m", "onnxd", "init", tmp_path / "new"]
    subprocess.run(command, check=True)
    path = tmp_path / "new/config.toml"
    assert path.read_text() == (ROOT / "config.toml").read_text()
    config = load_config(path)
    assert config.paths.inbox == tmp_path / "new/inbox" and config.paths.inbox.is_dir()
    assert config.model_dump(exclude={"paths"}) == Config().model_dump(exclude={"paths"})
    path.write_text("# mine")
    subprocess.run(command, check=True)
    assert path.read_text() == "# mine"


def test_a_drops_options_lie_over_the_defaults_key_by_key(tmp_path):
    (tmp_path / "config.toml").write_text("[model]\nthreads = 3\n[model.accuracy]\nmin_samples = 7")
    (tmp_path / "net.toml").write_text("[accuracy]\nmin_cosine = 0.9")
    options = load_options(load_config(tmp_path / "config.toml"), tmp_path / "net.toml", "net.toml")
    assert (options.threads, options.accuracy.min_samples, options.accuracy.min_cosine) == (
        3,
        7,
        0.9,
    )
