"""The settings that matrix 0.2.6 gives the models it knows."""

from typing import Any, Final, NamedTuple


class Preset(NamedTuple):
    name: str
    tensor: int
    pipeline: int
    # None where matrix asks for 131,072 tokens or more, which many models do not have.
    length: int | None
    concurrent: int
    parser: str | None = None
    flags: tuple[tuple[str, Any], ...] = ()


_LLAMA: Final = "llama3_json"
_TRUST: Final = (("trust-remote-code", True),)
_IMAGES: Final = (("limit-mm-per-prompt", "image=128"),)
_NO_WINDOW: Final = (("disable-sliding-window", True),)
_FOUR_BITS: Final = (("quantization", "bitsandbytes"), ("load-format", "bitsandbytes"))

# fmt: off
BY_MODEL: Final = {
    "meta-llama/Llama-3.1-3B-Instruct": Preset("3B", 1, 1, None, 256, _LLAMA),
    "meta-llama/Llama-3.1-8B-Instruct": Preset("8B", 1, 1, None, 150, _LLAMA),
    "meta-llama/Llama-3.1-70B-Instruct": Preset("70B", 4, 1, 30960, 100, _LLAMA),
    "meta-llama/Llama-3.1-405B-Instruct-FP8": Preset("405B-FP8", 8, 1, 10240, 50, _LLAMA),
    "meta-llama/Llama-3.1-405B-Instruct": Preset("405B", 8, 2, 10240, 50, _LLAMA),
    "meta-llama/Llama-3.3-70B-Instruct": Preset("3_3_70B", 4, 1, 32768, 100, _LLAMA),
    "meta-llama/Llama-4-Scout-17B-16E-Instruct": Preset("scout", 4, 1, 32768, 100, _LLAMA),
    "meta-llama/Llama-4-Maverick-17B-128E-Instruct-FP8":
        Preset("maverick-fp8", 8, 1, 128000, 100, _LLAMA),
    "deepseek-ai/DeepSeek-R1": Preset("deepseek-r1", 8, 3, 32768, 80, None, _TRUST),
    "facebook/cwm": Preset("cwm", 2, 1, None, 150, _LLAMA),
    "google/gemma-3-270m-it": Preset("gemma-3-270m-it", 1, 1, None, 64, None, _IMAGES),
    "google/gemma-3-4b-it": Preset("gemma-3-4b-it", 1, 1, None, 64, None, _IMAGES),
    "google/gemma-3-12b-it": Preset("gemma-3-12b-it", 4, 1, None, 64, None, _IMAGES),
    "google/gemma-3-27b-it": Preset("gemma-3-27b-it", 8, 1, None, 64, None, _IMAGES),
    "mistralai/Ministral-8B-Instruct-2410":
        Preset("mistral-8B", 1, 1, 32768, 150, None, _NO_WINDOW),
    "mistralai/Mistral-7B-Instruct-v0.1":
        Preset("mistralai-7B", 2, 1, 4096, 150, None, (*_NO_WINDOW, ("dtype", "half"))),
    "moonshotai/Kimi-K2-Instruct-0905": Preset("kimi-k2", 8, 2, None, 64, "kimi_k2", _TRUST),
    "openai/gpt-oss-20b": Preset("gpt-oss-20b", 1, 1, None, 64, "openai"),
    "openai/gpt-oss-120b": Preset("gpt-oss-120b", 2, 1, None, 64, "openai"),
    "Qwen/Qwen2.5-7B-Instruct": Preset("Qwen2.5-7B", 1, 1, 32768, 150, "hermes"),
    "Qwen/Qwen2.5-32B-Instruct": Preset("Qwen2.5-32B", 2, 1, 32768, 100, "hermes"),
    "Qwen/Qwen2.5-72B-Instruct": Preset("Qwen2.5-72B", 4, 1, 32768, 100),
    "Qwen/Qwen3-8B": Preset("Qwen3-8B", 1, 1, None, 150, "hermes"),
    "Qwen/Qwen3-32B": Preset("Qwen3-32B", 2, 1, 32768, 100, "hermes"),
    "Qwen/Qwen3-235B-A22B": Preset("Qwen3-235B-A22B", 8, 2, 32768, 50, "hermes"),
    "Qwen/Qwen3-VL-30B-A3B-Instruct": Preset(
        "Qwen3-VL-30B-A3B-Instruct", 2, 1, None, 128, "hermes", (("mm-encoder-tp-mode", "data"),)
    ),
    "unsloth/mistral-7b-instruct-v0.2-bnb-4bit":
        Preset("unsloth-mistral-7B", 1, 1, 32768, 256, None, _FOUR_BITS),
}
# fmt: on
BY_SIZE: Final = {preset.name.lower(): preset for preset in BY_MODEL.values()}
