import pytest

from onnxd.config import Config, ConfigError, for_drop, load_config, load_options
from onnxd.messages import Drop


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("[inbox]\nsetle_seconds = 1", 'did you mean "inbox.settle_seconds"'),
        ('effort = "quick"', 'did you mean "model.effort"'),
        ('[options]\neffort = "quick"', "go under"),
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


def test_a_drops_options_lie_over_the_defaults_key_by_key(tmp_path):
    (tmp_path / "config.toml").write_text("[model]\nthreads = 3\n[model.accuracy]\nmin_samples = 7")
    (tmp_path / "net.toml").write_text("[accuracy]\nmin_cosine = 0.9")
    options = load_options(load_config(tmp_path / "config.toml"), tmp_path / "net.toml", "net.toml")
    assert (options.threads, options.accuracy.min_samples, options.accuracy.min_cosine) == (
        3,
        7,
        0.9,
    )


@pytest.mark.parametrize(
    ("table", "words"),
    [
        ('scheduler = "tcp://192.0.2.1:8786"', "needs mutual TLS"),
        ('scheduler = "tls://192.0.2.1:8786"\nca = "ca.pem"', "all of ca, certificate, key"),
        ('scheduler = "127.0.0.1:8786"', "must look like"),
        ("wait_seconds = 5", "needs a scheduler"),
    ],
)
def test_an_unsafe_or_partial_table_is_refused(tmp_path, table, words):
    (tmp_path / "config.toml").write_text(f"[fleet]\n{table}")
    with pytest.raises(ConfigError, match=words):
        load_config(tmp_path / "config.toml")


def test_a_released_openvino_table_keeps_working(tmp_path):
    options = {"device_type": "GPU", "precision": "FP16", "num_of_threads": 2}
    table = {"python": tmp_path / "bin/python", "options": options}
    config = Config.model_validate({"providers": {"openvino": table}})
    packages = tmp_path / "lib/python3.11/site-packages"
    (packages / "onnxruntime_openvino-1.24.1.dist-info").mkdir(parents=True)
    session = config.session("openvino")
    assert session.provider == "OpenVINOExecutionProvider"
    assert session.provider_options["precision"] == "FP16"
    (packages / "openvino-2026.5.1.dist-info").mkdir()
    session = config.session("openvino")
    assert session.provider == "OpenVINO"
    assert session.provider_options == {
        "device_type": "GPU",
        "INFERENCE_PRECISION_HINT": "f16",
        "INFERENCE_NUM_THREADS": "2",
    }


@pytest.mark.parametrize(
    ("drop", "resize"),
    [
        (Drop("net", "net.pt", "file"), (64,)),
        (Drop("net", "net", "pretrained"), None),
        (Drop("net", "net/model.onnx", "file", assets=("net/preprocessor_config.json",)), None),
    ],
)
def test_a_default_preprocess_yields_to_a_drops_own_preprocessing(tmp_path, drop, resize):
    (tmp_path / "config.toml").write_text("[model.preprocess]\nresize = 64")
    (tmp_path / "net.toml").write_text("[preprocess]\nstd = [0.5, 0.5, 0.5]")
    config = for_drop(load_config(tmp_path / "config.toml"), drop)
    for options in (config.model, load_options(config, tmp_path / "net.toml", "net.toml")):
        assert options.preprocess.message().resize == resize
