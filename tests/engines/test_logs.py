import pytest
from hypothesis import given
from hypothesis import strategies as st

from stoker.engines.logs import cause

ECHO = """\
(APIServer pid=7) Traceback (most recent call last):
(APIServer pid=7)     raise RuntimeError(
(APIServer pid=7) RuntimeError: Engine core initialization failed. See root cause above.
INFO 01-01 00:00:01 [launcher.py:1] Shutting down
"""
CORE = "\x1b[0;36m(EngineCore pid=9)\x1b[0m ERROR 01-01 00:00:00 [core.py:11] "


@pytest.mark.parametrize(
    ("log", "expected"),
    [
        (
            f"{CORE}ValueError: No room for the KV cache\n{ECHO}",
            "ValueError: No room for the KV cache",
        ),
        (
            f"{CORE}torch.OutOfMemoryError: CUDA out of memory.\n{ECHO}",
            "torch.OutOfMemoryError: CUDA out of memory. "
            "Lower max-model-len or max-num-seqs, or give the replica more memory.",
        ),
        (
            "usage: vllm [-h]\nvllm: error: unrecognized arguments: --x\n",
            "vllm: error: unrecognized arguments: --x",
        ),
        (
            "(APIServer pid=7) pydantic_core.ValidationError: 1 validation error for ModelConfig\n"
            "(APIServer pid=7)   Value error, max_model_len is too long [type=value_error, …]\n"
            "(APIServer pid=7)     For further information visit the docs\n",
            "max_model_len is too long",
        ),
        (
            f"{CORE}    assert self.tensors is not None\n{CORE}AssertionError\n{ECHO}",
            "AssertionError: assert self.tensors is not None",
        ),
        ("loading\nerror: cannot open model.gguf\nbye\n", "error: cannot open model.gguf"),
        (
            f"{CORE}RuntimeError: Failed to find C compiler.\n{ECHO}",
            "RuntimeError: Failed to find C compiler. Install gcc and Python's headers.",
        ),
        ("loading\nno licence\n", "no licence"),
        ('ValueError: a client\'s prompt\nINFO: "POST /v1/completions HTTP/1.1" 200 OK\n', ""),
        ('OSError: no disk\nINFO: "GET /metrics HTTP/1.1" 200 OK\n', "OSError: no disk"),
        ("", ""),
    ],
)
def test_the_cause_is_found_behind_its_echoes(log, expected):
    assert cause(log) == expected


@pytest.mark.parametrize(
    "text",
    [
        "postgres://me:s3cretvalue@db",
        "Bearer s3cretvalue",
        "hf_s3cretvalue",
        "api_key=['s3cretvalue']",
        "from-the-environ",
    ],
)
def test_a_cause_holds_no_secret(text, monkeypatch):
    monkeypatch.setenv("SOME_TOKEN", "from-the-environ")
    found = cause(f"OSError: refused {text}")
    assert "***" in found and "s3cret" not in found and "environ" not in found


@given(st.text("Eror: \n(x", max_size=30), st.integers(1, 300))
def test_any_log_gives_one_short_line(text, times):
    found = cause(text * times)
    assert len(found) < 600 and "\n" not in found
