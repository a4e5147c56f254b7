"""llm-engine's own form of a completion, to and from OpenAI's."""

from typing import Annotated, Any, Final

import msgspec
from msgspec import Meta, Struct

from stoker.compat.llm_engine.wire import present
from stoker.spec.errors import BadInput, EngineError

_Penalty = Annotated[float, Meta(ge=0, le=2)]
_GUIDES: Final = ("guided_json", "guided_regex", "guided_choice", "guided_grammar")


class Sampling(Struct, kw_only=True):
    max_new_tokens: Annotated[int, Meta(ge=1)]
    temperature: Annotated[float, Meta(ge=0, le=1)]
    stop_sequences: list[str] | None = None
    return_token_log_probs: bool = False
    presence_penalty: _Penalty | None = None
    frequency_penalty: _Penalty | None = None
    top_k: int = -1
    top_p: Annotated[float, Meta(gt=0, le=1)] = 1
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    guided_json: dict[str, Any] | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    guided_grammar: str | None = None

    def openai(self) -> dict[str, Any]:
        """Defaults are left out, as not every engine knows vLLM's fields."""
        guides = present({name: getattr(self, name) for name in _GUIDES})
        if len(guides) > 1:
            raise BadInput(f"Send at most one of {', '.join(guides)}.")
        if self.top_k != -1 and self.top_k < 1:
            raise BadInput("`top_k` must be -1, or positive.")
        if self.temperature == 0 and (self.top_k, self.top_p) != (-1, 1):
            raise BadInput("`top_k` and `top_p` need a `temperature` above 0.")
        return guides | present(
            {
                "max_tokens": self.max_new_tokens,
                "temperature": self.temperature,
                "stop": self.stop_sequences or None,
                "logprobs": 1 if self.return_token_log_probs else None,
                "presence_penalty": self.presence_penalty,
                "frequency_penalty": self.frequency_penalty,
                "top_k": None if self.top_k == -1 else self.top_k,
                "top_p": None if self.top_p == 1 else self.top_p,
                "include_stop_str_in_output": self.include_stop_str_in_output or None,
                "skip_special_tokens": None if self.skip_special_tokens else False,
            }
        )


class _Logprobs(Struct):
    tokens: list[str]
    token_logprobs: list[float]


class Choice(Struct):
    text: str = ""
    logprobs: _Logprobs | None = None
    finish_reason: str | None = None

    @property
    def tokens(self) -> list[dict[str, Any]] | None:
        if self.logprobs is None:
            return None
        pairs = zip(self.logprobs.tokens, self.logprobs.token_logprobs, strict=False)
        return [{"token": token, "log_prob": log_prob} for token, log_prob in pairs]


class _Usage(Struct):
    prompt_tokens: int
    completion_tokens: int


class Completion(Struct):
    """An engine's whole reply, or one event of its stream."""

    choices: tuple[Choice, ...] = ()
    usage: _Usage | None = None

    @property
    def counts(self) -> dict[str, int]:
        if self.usage is None:
            return {}
        return {
            "num_prompt_tokens": self.usage.prompt_tokens,
            "num_completion_tokens": self.usage.completion_tokens,
        }

    def output(self) -> dict[str, Any]:
        if not (self.choices and self.usage):
            raise EngineError("The engine's reply lacks its text or its token counts.")
        return {"text": self.choices[0].text, **self.counts, "tokens": self.choices[0].tokens}


def completion(data: object) -> Completion:
    try:
        return msgspec.convert(data, Completion)
    except msgspec.ValidationError as error:
        raise EngineError(f"The engine's reply is not a completion: {error}.") from None
