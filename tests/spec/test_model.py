import pytest
from hypothesis import given
from hypothesis import strategies as st

from stoker.spec.errors import BadInput, Conflict, SetupError
from stoker.spec.model import ModelSpec, parse_spec
from stoker.spec.names import RESERVED, check_name, check_namespace, default_name, did_you_mean
from stoker.spec.values import expand, parse_duration, parse_size


def spec(**fields):
    return parse_spec({"source": "org/model", **fields})


@pytest.mark.parametrize(
    ("written", "bounds"),
    [
        (3, (3, 3)),
        ("0:4", (0, 4)),
        ({"min": 2}, (2, 2)),
        ({"min": 0}, (0, 1)),
        ({"max": 5}, (1, 5)),
    ],
)
def test_replicas_are_a_number_bounds_or_a_mapping(written, bounds):
    replicas = spec(replicas=written).replicas
    assert (replicas.min, replicas.max) == bounds


@pytest.mark.parametrize(
    ("fields", "said"),
    [
        ({"source": "https://huggingface.co/org/m/tree/main"}, "Give its id, org/m"),
        ({"source": "http://127.0.0.1:9000/v1"}, "goes in `urls`"),
        ({"command": ["x"]}, "it has `source` and `command`"),
        ({"source": None}, "it has none"),
        ({"source": " "}, "source: This is empty"),
        ({"source": None, "command": []}, "command: This is empty"),
        ({"source": None, "command": "x 'y"}, "command: No closing quotation"),
        ({"source": None, "urls": "host:80"}, "Expected an address"),
        ({"source": None, "urls": "http://a:b@host"}, "would be stored"),
        ({"source": None, "urls": "http://host", "engine": "vllm"}, "engine: This has no effect"),
        ({"replicas": -1}, "not a number of replicas"),
        ({"replicas": True}, "not a number of replicas"),
        ({"replicas": "4:2"}, "more than the most"),
        ({"replicas": {"idle": "soon"}}, "replicas.idle: 'soon' is not a duration"),
        ({"max_concurrent": "${N}"}, "a variable, which only text may hold"),
        ({"resources": {"gpus": 1.5}}, "a whole number of them"),
        ({"resources": {"gpu": 1}}, "Did you mean gpus?"),
        ({"checks": [{"prompt": "a", "matches": "("}]}, "checks[0].matches: This is not a regular"),
        ({"routes": ["/a/../b"]}, "is not a route"),
        ({"env": {"A B": "c"}}, "name of an environment variable"),
        ({"env": {"A": "\0"}}, "zero byte"),
        ({"args": {"a-b": 1, "a_b": 2}}, "given twice"),
        ({"args": {"seed": float("nan")}}, "cannot be written as JSON"),
        ({"aliases": ["v1/x"]}, "own route"),
    ],
)
def test_mistake_is_named(fields, said):
    with pytest.raises(BadInput) as caught:
        spec(**fields)
    assert said in caught.value.message


def test_pasted_secret_is_not_repeated():
    with pytest.raises(BadInput) as caught:
        parse_spec({"urls": "http://host", "api_key_env": "sk-secret"})
    assert "sk-secret" not in caught.value.message


@pytest.mark.parametrize("replicas", [0, "0:1", "0:3", 2, {"min": 1, "max": 4, "warm": "1h"}])
@pytest.mark.parametrize("terse", [True, False])
def test_spec_survives_the_store(replicas, terse):
    made = spec(replicas=replicas, args={"a-b.c_d": None}, resources={"memory": "1GiB"})
    assert ModelSpec.model_validate_json(made.model_dump_json(exclude_defaults=terse)) == made


def test_only_what_an_engine_runs_decides_a_release():
    assert spec(replicas=4, aliases="x", public=True).recipe == spec().recipe
    assert spec(args={"seed": 1}).recipe != spec().recipe


def test_variables_are_stored_as_written_and_resolved_at_launch():
    made = spec(env={"TOKEN": "a-${T}"}, args={"hf-overrides": {"k": ["${T}", "$${T}", "${U:-u}"]}})
    launched = made.expanded({"T": "${secret}"})
    assert launched.env == {"TOKEN": "a-${secret}"}
    assert launched.args == {"hf-overrides": {"k": ["${secret}", "${T}", "u"]}}
    assert "secret" not in made.model_dump_json()
    with pytest.raises(SetupError, match=r"\$\{T\} is not set"):
        made.expanded({})


@given(st.text().filter(lambda text: "${" not in text))
def test_text_without_a_variable_is_left_alone(text):
    assert expand(text, {}) == text


@given(st.integers(0, 99), st.integers(0, 99), st.integers(0, 99))
def test_duration_adds_up_its_parts(hours, minutes, seconds):
    assert (
        parse_duration(f"{hours}h {minutes}M{seconds} s") == hours * 3600 + minutes * 60 + seconds
    )


def test_sizes_tell_decimal_from_binary_units():
    sizes = [parse_size(text) for text in ("512", "2kb", "4 GiB", "1.5Mi", "1G")]
    assert sizes == [512, 2000, 4 << 30, 3 << 19, 10**9]


@pytest.mark.parametrize("text", ["", "-1", "1,5", "1e9", "nan", "5 parsecs", "1m30", "1.5.5s"])
@pytest.mark.parametrize("parse", [parse_duration, parse_size])
def test_unclear_quantity_is_refused(parse, text):
    with pytest.raises(BadInput):
        parse(text)


@pytest.mark.parametrize("name", ["org/Model-1.5_x", "llama3:8b", "admin-bot", "v10", "rerank"])
def test_names_may_hold_slashes_and_colons(name):
    assert check_name(name) == name


@pytest.mark.parametrize(
    "name", ["", "a b", "a?b", "a%2f", "/a", "a//b", "a/../b", "-a", "a\n", "x" * 201, *RESERVED]
)
def test_name_that_no_url_or_command_could_hold_is_refused(name):
    with pytest.raises(BadInput):
        check_name(name)


def test_models_aliases_and_adapters_share_one_namespace():
    check_namespace({"a": spec(aliases="x"), "b": spec(adapters={"y": "org/lora"})})
    with pytest.raises(Conflict, match="'x', an adapter of b, is also an alias of a"):
        check_namespace({"a": spec(aliases="x"), "b": spec(adapters={"x": "org/lora"})})


def test_default_name_is_the_hub_id_or_the_folders_name():
    assert default_name("org/model") == "org/model"
    assert default_name("/data/my model/") == "my-model"


def test_suggestion_is_made_only_when_one_is_close():
    names = ["chat", "Org/SmolLM2"]
    assert did_you_mean("caht", names) == " Did you mean chat?"
    assert did_you_mean("smollm2", names) == " Did you mean Org/SmolLM2?"
    assert did_you_mean("whisper", names) == ""
