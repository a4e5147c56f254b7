"""Made-up hardware, and models that have the shape of real ones and no weights."""

import json

from stoker.engines.resolve import resolve
from stoker.spec.hardware import Gpu, Hardware
from stoker.spec.model import parse_spec
from stoker.spec.progress import Progress
from stoker.spec.settings import GIB

CPU = Hardware("x86_64", tuple(range(8)), 32 * GIB)
BFLOAT_CPU = Hardware("x86_64", tuple(range(8)), 32 * GIB, frozenset({"avx512_bf16"}))
GPUS = Hardware(
    "x86_64",
    tuple(range(32)),
    256 * GIB,
    gpus=tuple(Gpu(str(n), "H100", 80 * GIB) for n in range(4)),
)
LLAMA_8B = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "torch_dtype": "bfloat16",
    "hidden_size": 4096,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
}


def model(folder, size=1024, template=None, tokens=(), **config):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(LLAMA_8B | config))
    added = {str(number): {"content": token} for number, token in enumerate(tokens)}
    tokenizer = {"chat_template": template, "added_tokens_decoder": added}
    (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer))
    with (folder / "model.safetensors").open("wb") as sparse:
        sparse.truncate(size)
    return folder


def resolved(settings, source, engine, *, on=CPU, previous=None, progress=None, **spec):
    recipe = parse_spec({"source": str(source), "engine": str(engine), **spec})
    return resolve(recipe, on, settings, progress or Progress(), previous, name="m")
