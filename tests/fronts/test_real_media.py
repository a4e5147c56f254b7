"""Sound and pictures on real vLLM."""

import base64
import http.server
import io
import json
import math
import struct
import subprocess
import threading
import wave

import openai
import psutil
import pytest

from tests.support.real import quick
from tests.support.server import Stoker

pytestmark = pytest.mark.real

# A text model refuses any image before it looks at the URL, and a model that sees is slow to
# start. So this runs vLLM's own fetcher, with the domains and variables of a running engine.
FETCH = """
import json, sys
from vllm.multimodal.media import MediaConnector

def fetched(domains, url):
    try:
        return len(MediaConnector(allowed_media_domains=domains).fetch_audio(url)[0]) > 0
    except Exception as error:
        return str(error)

print(json.dumps([fetched(*case) for case in json.load(sys.stdin)]))
"""


def tone():
    sound = io.BytesIO()
    with wave.open(sound, "wb") as file:
        file.setparams((1, 2, 16000, 0, "NONE", ""))
        file.writeframes(
            struct.pack("<16000h", *(int(9000 * math.sin(n / 6)) for n in range(16000)))
        )
    return sound.getvalue()


@pytest.fixture(scope="module")
def whisper(tmp_path_factory):
    with Stoker(tmp_path_factory.mktemp("whisper") / "home") as server:
        models = {"ears": quick("openai/whisper-tiny", aliases=["whisper-1"])}
        yield server.start(models=models, timeout=800)


@pytest.fixture
def host():
    """A media host on loopback, and the paths that it was asked for."""
    asked = []

    class Media(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_response(302 if self.path == "/moved" else 200)
            self.send_header("location", "/elsewhere")
            self.end_headers()
            self.wfile.write(b"" if self.path == "/moved" else tone())

    with http.server.HTTPServer(("127.0.0.1", 0), Media) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", asked
        server.shutdown()


def test_whisper_transcribes_in_each_form(whisper):
    create = whisper.openai().audio.transcriptions.create
    ask = {
        "model": "whisper-1",
        "file": ("tone.wav", tone()),
        "language": "en",
        "temperature": 0,
        "extra_body": {"max_completion_tokens": 8},
    }
    heard = create(**ask)
    assert heard.text.strip()
    assert heard.usage.seconds == 1
    assert create(**ask, response_format="text") == heard.text + "\n"
    events = [event.to_dict(warnings=False) for event in create(**ask, stream=True)]
    assert (
        "".join(e["choices"][0]["delta"]["content"] for e in events).strip() == heard.text.strip()
    )
    with pytest.raises(openai.BadRequestError, match="audio"):
        create(**ask | {"file": ("tone.wav", b"No sound.")})


def test_an_engine_fetches_only_from_listed_domains(whisper, host):
    url, asked = host
    engine = psutil.Process(whisper.replicas("ears")[0]["pid"])
    line = engine.cmdline()
    given = line[line.index("--allowed-media-domains") + 1 :]
    unlisted = given[: next(at for at, word in enumerate(given) if word.startswith("--"))]
    cases = [
        (unlisted, f"{url}/unlisted"),
        (unlisted, "data:audio/wav;base64," + base64.b64encode(tone()).decode()),
        (["127.0.0.1"], f"{url}/listed"),
        (["127.0.0.1"], f"{url}/moved"),
    ]
    output = subprocess.run(
        [line[0], "-c", FETCH],
        input=json.dumps(cases),
        env=engine.environ() | {"no_proxy": "127.0.0.1"},
        capture_output=True,
        text=True,
    )
    assert output.returncode == 0, output.stderr
    refusal, *fetched, _ = json.loads(output.stdout.splitlines()[-1])
    assert "media_domains" in refusal
    assert (fetched, asked) == ([True, True], ["/listed", "/moved"])
