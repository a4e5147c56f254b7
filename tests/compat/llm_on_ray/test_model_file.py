import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stoker.compat.files import read_config
from stoker.spec.errors import BadInput

USUAL = """\
port: 8123
name: 1.10
route_prefix: /team/small/
num_replicas: 2
cpus_per_worker: 24000
gpus_per_worker: 0
deepspeed: false
workers_per_group: 2
device: CPU
vllm:
  enabled: true
  precision: fp32
  block_size: 16
  max_num_seqs: 8
  max_seq_len_to_capture: 4096
ipex:
  enabled: true
  precision: bf16
model_description:
  model_id_or_path: org/small
  tokenizer_name_or_path: org/small
  chat_template: llm_on_ray/inference/models/templates/template_gpt2.jinja
  prompt: {intro: '', stop_words: []}
  config: {use_auth_token: hush, trust_remote_code: True}
colour: red
"""


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("llm-on-ray") / "model.yaml"

    def read(text=None, serving=True, described=(), **keys):
        description = {"model_id_or_path": "org/small", **dict(described)}
        path.write_text(text or json.dumps({"model_description": description, **keys}))
        return read_config(path, serving=serving)

    return read


def dropped(notes):
    return [note.split(": ")[1] for note in notes if "Not carried over" in note]


def test_each_key_is_carried_over_or_reported(read):
    config, notes = read(USUAL)
    spec = config.models["1.10"]
    assert (spec.source, spec.aliases, spec.stream_usage) == ("org/small", ("team/small",), True)
    assert (spec.replicas.min, spec.replicas.max, spec.max_concurrent) == (2, 2, 100)
    assert (spec.resources.gpus, spec.resources.cpus, config.server) == (0, None, {"port": 8123})
    assert spec.args == {
        "chat-template": "own-or-plain",
        "trust-remote-code": True,
        "dtype": "float32",
        "max-num-seqs": 8,
    }
    assert dropped(notes) == [
        "cpus_per_worker",
        "vllm.max_seq_len_to_capture",
        "ipex.enabled",
        "model_description.chat_template",
        "model_description.config.use_auth_token",
        "colour",
    ]
    assert "model.yaml:17: ipex.enabled" in notes[2]
    assert "hush" not in str(notes)


def test_a_running_server_keeps_its_address(read):
    config, notes = read(serving=False, port=9000, host="0.0.0.0")
    assert (config.server, sorted(dropped(notes))) == ({}, ["host", "port"])


def test_gpus_and_autoscaling_are_carried_over(read):
    scaling = {"min_replicas": 0, "max_replicas": 4, "target_ongoing_requests": 2.5}
    config, notes = read(
        device="cuda",
        gpus_per_worker=0.5,
        vllm={"enabled": True, "gpu_memory_utilization": 0.4},
        autoscaling_config=scaling | {"downscale_delay_s": 60, "smoothing_factor": 2},
    )
    spec = config.models["default"]
    assert spec.replicas.model_dump() == {"min": 0, "max": 4, "target": 3, "idle": 60, "warm": 0}
    assert (spec.resources.gpus, spec.args["gpu-memory-utilization"]) == (0.5, 0.4)
    assert dropped(notes) == ["autoscaling_config.smoothing_factor"]


def test_a_template_beside_the_file_is_found(read):
    template = read()[0].folder / "mine.jinja"
    template.write_text("{{ messages }}")
    config, notes = read(described={"chat_template": "mine.jinja"})
    assert (config.models["default"].args, notes) == ({"chat-template": str(template)}, [])


def test_an_adapter_answers_to_the_name_that_clients_know(read):
    config, _ = read(
        name="sql", described={"peft_model_id_or_path": "org/lora", "peft_type": "lora"}
    )
    assert config.models["sql-base"].adapters == {"sql": "org/lora"}


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"described": {"model_id_or_path": None}}, "model_description.model_id_or_path: This"),
        ({"device": "tpu"}, "device: Expected cpu, cuda"),
        ({"vllm": {"enabled": True, "precision": "fp16"}}, "vllm.precision: Expected bf16"),
        ({"vllm": True}, "vllm: Expected a mapping"),
        ({"num_replicas": "two"}, "num_replicas: Expected a whole number"),
        ({"autoscaling_config": {"min_replicas": 3}}, "autoscaling_config.min_replicas: This"),
        ({"name": "my model"}, "name: The name 'my model' holds"),
    ],
)
def test_a_mistake_is_named_in_llm_on_rays_words(read, keys, said):
    with pytest.raises(BadInput, match=f"model.yaml:1: {said}"):
        read(**keys)


KEYS = "name port route_prefix num_replicas device cpus_per_worker gpus_per_worker deepspeed \
workers_per_group vllm autoscaling_config max_ongoing_requests"
INNER = st.sampled_from(["enabled", "max_replicas", "target_ongoing_requests", "block_size"])
SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text("a/.-", max_size=4)


@given(st.dictionaries(st.sampled_from(KEYS.split()), SCALARS | st.dictionaries(INNER, SCALARS)))
def test_any_value_gives_a_model_or_a_message(read, keys):
    try:
        assert len(read(**keys)[0].models) == 1
    except BadInput as error:
        assert "model.yaml:1: " in error.message
