"""The figures of one answer, and how `kvpack generate` words them."""

from dataclasses import dataclass

from kvpack.cli.console.output import format_bytes

# Below about this many tokens, exact rows and unused room can outweigh what a format saves.
SHORT_CONTEXT = 512
#: Every line begins with a label of this many columns.
LABEL_WIDTH = 9


@dataclass(frozen=True)
class Report:
    """The fields are the keys of `--json`."""

    text: str
    token_ids: list[int]
    #: "stop" if the model ended its answer, "length" if it ran out of room, "interrupted" after Ctrl-C.
    finish_reason: str
    kv_cache_dtype: str
    backend: str
    dtype: str
    compiled: bool
    prompt_tokens: int
    reused_tokens: int
    new_tokens: int
    cache_tokens: int
    cache_bytes: int
    cache_bytes_16bit: int
    prompt_seconds: float
    tokens_per_second: float

    def format_line(self) -> str:
        model = f"model in {self.dtype}{', compiled' if self.compiled else ''}"
        return f"format   {self.kv_cache_dtype}, on the {self.backend} backend, {model}"

    def cache_line(self) -> str:
        size, plain = self.cache_bytes, self.cache_bytes_16bit
        ratio = f"{plain / size:.1f}x smaller" if 0 < size <= plain else f"{size / max(plain, 1):.1f}x larger"
        if self.kv_cache_dtype == self.dtype:
            ratio = "not quantized; --kv-cache-dtype pack4 shrinks it"
        elif size > plain and self.cache_tokens < SHORT_CONTEXT:
            ratio += "; the saving comes with longer texts"
        held = f"{format_bytes(size)} for {self.cache_tokens:,} tokens"
        return f"cache    {held}, against {format_bytes(plain)} at 16 bits ({ratio})"

    def prompt_line(self) -> str:
        # The last token is read by the step that begins the answer.
        unread = self.prompt_tokens - 1 - self.reused_tokens
        return reading_line("prompt", self.prompt_tokens, self.reused_tokens, unread, self.prompt_seconds)

    def answer_line(self) -> str:
        ending = {"length": ", cut off by --max-new-tokens", "interrupted": ", stopped"}.get(self.finish_reason, "")
        return f"answer   {self.new_tokens:,} tokens, at {self.tokens_per_second:,.1f} tokens/s{ending}"


def reading_line(label: str, tokens: int, reused: int, unread: int, seconds: float) -> str:
    parts = [f"{label:8} {tokens:,} tokens"]
    if reused:
        parts.append(f"{reused:,} reused")
    if unread:
        parts.append(f"{'the rest ' if reused else ''}read in {seconds:,.1f} s, at {unread / seconds:,.0f} tokens/s")
    return ", ".join(parts)
