import re
import tomllib
from pathlib import Path

import pytest

from inferlog.agents.logs.settings import settings_of
from inferlog.pipeline.errors import SetupError
from inferlog.pipeline.settings import Settings, load_settings

PAGE = (Path(__file__).parents[2] / "docs" / "settings.md").read_text()


@pytest.fixture
def load(tmp_path):
    def load(text, **flags):
        (tmp_path / "s.toml").write_text(text)
        return load_settings(tmp_path / "s.toml", **flags)

    return load


def test_flags_come_before_variables_and_those_before_the_file(load, monkeypatch):
    for name, value in {"STORE": "variable", "GROUP": "variable", "LOGS__MAX_AGE": "5"}.items():
        monkeypatch.setenv(f"INFERLOG_{name}", value)
    settings = load('store = "file"\ngroup = "file"\n[logs]\nmax_age = 9\nmax_bytes = "1MiB"', store="flag")
    assert (settings.store, settings.group) == ("flag", "variable")
    assert (settings.logs.max_age, settings.logs.max_bytes) == (5, 2**20)


@pytest.mark.parametrize(
    ("text", "variable", "agents"),
    [
        ("", "", ["logs", "training", "labels"]),
        ('agent = "logs"', "", ["logs"]),
        ('agent = ["labels", "logs", "logs"]', "", ["logs", "labels"]),
        ('agent = "logs"', "training", ["training"]),
        ("", '["logs", "training"]', ["logs", "training"]),
    ],
)
def test_agent_takes_one_name_or_a_list(load, monkeypatch, text, variable, agents):
    monkeypatch.setenv("INFERLOG_AGENT", variable)
    assert list(load(text).agents) == agents


@pytest.mark.parametrize(
    ("text", "written", "table"),
    [("", "FraudV2", "FraudV2"), ("", "ctr", "ctr"), ("", "CTR", "ctr"), ("[models.CTR]", "CTR", "CTR")],
)
def test_a_variable_sets_one_table(load, monkeypatch, text, written, table):
    monkeypatch.setenv(f"INFERLOG_MODELS__{written}__DROP_FIELDS", '["q"]')
    assert {name: own.drop_fields for name, own in load(text).models.items()} == {table: ["q"]}


def test_no_rule_is_lost_to_a_variable_in_another_case(load, monkeypatch):
    monkeypatch.setenv("INFERLOG_MODELS__CTR__DROP_FIELDS", '["a"]')
    monkeypatch.setenv("INFERLOG_MODELS__Ctr__DROP_FIELDS", '["b"]')
    assert {name: own.drop_fields for name, own in load("").models.items()} == {"ctr": ["a"], "Ctr": ["b"]}
    monkeypatch.setenv("INFERLOG_MODELS__ctr__DROP_FIELDS", '["c"]')
    with pytest.raises(SetupError, match="differs only in case"):
        load("")


def test_a_model_inherits_the_defaults_table(load):
    settings = load('[models."*"]\nsample_pct = 5\nsample_salt = "s"\n[models.ctr]\nsample_pct = 50')
    model = settings_of(settings.models, "ctr")
    assert (model.sample_pct, model.sample_salt) == (50, "s")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[logs", "is not TOML"),
        ('broker = "nowhere"', "broker: expected HOST:PORT"),
        ('[logs]\nfolder = "../{model}"', "logs.folder: expected folders below logs/"),
        ('[logs]\ntopics = ["training-examples"]', "only once"),
        ('[logs]\ntopics = ["inference-labels"]', "the topic inference-labels can be named only once"),
        ('[logs]\ntopics = ["inference-labels"]', 'set labels.topics = ["inference-labels-2"]'),
        ("[models.ctr]\ncall_fields = true", "models.ctr: remove call_fields"),
        ('agent = "both"', 'agent = ["logs", "training"]'),
        ('agent = ["logs", "both"]', "Leave the setting out"),
        ('agent = "log"', "'logs', 'training' or 'labels'"),
        ("agent = []", "agent: "),
        ("[models.ctr]\nsample_pct = 101", "models.ctr.sample_pct"),
        ('[kafka]\npassword = "hunter2"', "go together"),
        ('[kafka]\npasword = "hunter2"', "kafka.pasword: no such setting"),
    ],
)
def test_a_wrong_setting_is_named_without_its_value(load, text, message):
    with pytest.raises(SetupError, match=re.escape(message)) as caught:
        load(text)
    assert "hunter2" not in str(caught.value)


def test_the_manual_has_a_valid_example():
    assert Settings.model_validate(tomllib.loads(re.search(r"```toml\n(.*?)```", PAGE, re.S)[1])).store
