import os
import re
import tomllib

import pytest

from rtd.errors import InvalidInputError
from rtd.server import Config, load_config
from rtd.units import GIB, MIB
from tests.support.daemon import clean_environment
from tests.support.prerequisites import ROOT


@pytest.fixture(autouse=True)
def isolated(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    for name in os.environ.keys() - clean_environment().keys():
        monkeypatch.delenv(name)


@pytest.fixture
def file(tmp_path):
    return tmp_path / "rtd.toml"


def refusal(path=None, **flags):
    with pytest.raises(InvalidInputError) as caught:
        load_config(path, flags)
    return str(caught.value)


def test_defaults_keep_everything_in_one_folder_and_on_loopback(tmp_path):
    config = load_config(None, {"warehouse": None, "memory": None})
    assert config.warehouse == str(tmp_path / "rtd-data/warehouse")
    assert config.state_dir == tmp_path / "rtd-data/state"
    assert (str(config.listen), config.memory, config.commit_interval) == ("127.0.0.1:8470", GIB, 10)


def test_flags_beat_variables_which_beat_the_file(file, monkeypatch):
    file.write_text('memory = "100MiB"\ncommit_interval = "1s"\nwrite_wait = "1s"')
    monkeypatch.setenv("RTD_MEMORY", "200MiB")
    monkeypatch.setenv("RTD_COMMIT_INTERVAL", "2s")
    settings = load_config(file, {"memory": "300MiB", "commit_interval": None}).engine_settings()
    assert (settings.memory_bytes, settings.commit_interval_s, settings.write_wait_s) == (300 * MIB, 2, 1)


def test_a_variable_can_name_the_file_and_foreign_variables_are_left_alone(file, monkeypatch):
    file.write_text('log_level = "DEBUG"')
    monkeypatch.setenv("RTD_CONFIG", str(file))
    monkeypatch.setenv("RTD_URL", "http://127.0.0.1:1")
    monkeypatch.setenv("RTD_ALLOWED_HOSTS", "a.test, B.test")
    config = load_config(None, {})
    assert (config.log_level, config.allowed_hosts) == ("debug", ("a.test", "b.test"))


@pytest.mark.parametrize(
    ("text", "key", "fix"),
    [
        ('memry = "1GiB"', "memry", "did you mean memory?"),
        ("[zzz]", "zzz", "the settings are warehouse"),
        ('memory = "lots"', "memory", "like 512MiB"),
        ("memory = 512", "memory", "at least 16 MiB"),
        ("commit_interval = 10", "commit_interval", "like 500ms, 10s"),
        ('commit_interval = "0s"', "commit_interval", "cannot be zero"),
        ('listen = "8470"', "listen", "like 127.0.0.1:8470"),
        ('listen = "localhost:99999"', "listen", "like 127.0.0.1:8470"),
        ('log_level = "loud"', "log_level", "'debug', 'info'"),
        ("iceberg = true", "iceberg", "'v3', 'v2' or 'off'"),
        ('allow_open = "perhaps"', "allow_open", "true or false"),
        ('state_dir = "s3://bucket/state"', "state_dir", "on this machine"),
        ('warehouse = ""', "warehouse", "must be a path"),
        ('storage = "fast"', "storage", "[storage] table"),
        ('[storage]\nmemory = "2GiB"', "storage.memory", "move it above"),
        ('tls_cert = "cert.pem"', "tls_cert", "set tls_key"),
        ('allowed_hosts = ["a.test:8470"]', "allowed_hosts", "without ports"),
    ],
)
def test_an_error_names_the_file_the_key_and_the_fix(file, text, key, fix):
    file.write_text(text)
    message = refusal(file)
    assert message.startswith(f"{file}: {key}: ")
    assert fix in message


def test_an_error_names_the_variable_or_flag_that_it_came_from(monkeypatch):
    monkeypatch.setenv("RTD_MEMORY", "lots")
    assert refusal().startswith("RTD_MEMORY: ")
    assert refusal(memory="1GiB", commit_interval="soon").startswith("--commit-interval: ")


def test_a_missing_or_broken_file_is_named(file):
    assert f"{file}: No such file" in refusal(file)
    file.write_text("\nmemory = 1GiB")
    assert re.match(rf"{re.escape(str(file))}: .*line 2", refusal(file))


@pytest.mark.parametrize("listen", ["0.0.0.0:8470", "[::]:8470", "192.0.2.1:8470", "rtd.test:8470"])
def test_listening_beyond_loopback_takes_tokens_or_consent(listen):
    assert re.search("tokens_file.*allow_open", refusal(listen=listen))
    assert str(load_config(None, {"listen": listen, "tokens_file": "tokens"}).listen) == listen
    assert load_config(None, {"listen": listen, "allow_open": True}).allow_open


@pytest.mark.parametrize("listen", ["127.0.0.1:0", "127.0.0.2:1", "[::1]:8470", "localhost:8470"])
def test_loopback_needs_neither(listen):
    assert load_config(None, {"listen": listen}).listen.is_loopback


def test_systemd_credentials_fill_in_what_is_not_set(tmp_path, monkeypatch, tokens_file):
    monkeypatch.setenv("CREDENTIALS_DIRECTORY", str(tmp_path))
    config = load_config(None, {})
    assert (config.tokens_file, config.tls_cert) == (tokens_file, None)
    assert load_config(None, {"tokens_file": "other"}).tokens_file == tmp_path / "other"


def test_storage_options_reach_the_engine_but_not_the_repr(file):
    file.write_text('warehouse = "sftp://me:hunter2hunter2@host/w"\n[storage]\nsecret = "hunter2hunter2"')
    config = load_config(file, {})
    assert config.engine_settings().storage_options == {"secret": "hunter2hunter2"}
    assert "hunter2" not in repr(config)


def test_the_local_example_holds_the_defaults():
    assert dict(load_config(ROOT / "configs/local.toml", {})) == dict(load_config(None, {}))


def test_the_s3_example_loads():
    config = load_config(ROOT / "configs/s3.toml", {})
    assert config.warehouse == "s3://my-bucket/warehouse"
    assert config.storage == {"client_kwargs": {"region_name": "eu-west-1"}}


def test_the_manual_lists_every_setting_with_its_default(file):
    rows = re.findall(r"^\| `\[?(\w+)\]?` \| (?:`(.*?)`)?", (ROOT / "docs/configuration.md").read_text(), re.MULTILINE)
    assert {key for key, _ in rows} == set(Config.model_fields)
    file.write_text("\n".join(f"{key} = {default}" for key, default in rows if default))
    assert len(tomllib.loads(file.read_text())) > 10
    assert dict(load_config(file, {})) == dict(load_config(None, {}))
