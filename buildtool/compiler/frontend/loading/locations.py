"""Where a source's files are: in which folder, or at which commits of the hub. Nothing here imports torch."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

from buildtool.compiler.frontend.request import ModelSource, SourceKind

TIMM_PREFIXES = ("hf-hub", "local-dir")
CHECKPOINTS: dict[SourceKind, tuple[str, ...]] = {
    "huggingface": (".safetensors", ".bin"),
    "sentence_transformers": (".safetensors", ".bin"),
    "timm": (".safetensors", ".bin", ".pth", ".tar"),
}
ADAPTER_CONFIG, MODULES, MODEL_CARD = "adapter_config.json", "modules.json", "README.md"
TOKENIZER_FILES = frozenset(
    {"tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "merges.txt"}
    | {"vocab.txt", "vocab.json", "tokenizer.model", "spiece.model", "spm.model", "sentencepiece.bpe.model"}
    | {"source.spm", "target.spm", "normalizer.json"}
)
ASSET_PATTERNS = (
    *sorted(TOKENIZER_FILES),
    *("chat_template.jinja", "chat_template.json", "config.json", "generation_config.json"),
    *("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"),
    *(MODULES, "sentence_bert_config.json", "config_sentence_transformers.json", "[1-9]_*/config.json"),
    *(MODEL_CARD, "LICEN[CS]E", "LICEN[CS]E.md", "LICEN[CS]E.txt", "NOTICE"),
)


@dataclass(frozen=True)
class Commits:
    """What a model is pinned to. As text, it is the model's commit, then a line for each other repository."""

    model: str | None = None  # None for a model in a folder
    code: dict[str, str] = field(default_factory=dict)  # of remote code, and of an adapter

    @classmethod
    def parse(cls, text: str | None) -> Commits:
        first, *others = (text or "").split("\n")
        return cls(first or None, dict(line.split("@") for line in others))

    def text(self) -> str:
        return "\n".join([self.model or "", *(f"{name}@{commit}" for name, commit in sorted(self.code.items()))])


def subfolder_of(source: ModelSource) -> str:
    written = source.subfolder or (source.args.get("subfolder") if source.kind == "huggingface" else None)
    return "/".join(Path(written or "").parts)


def split_timm_name(name: str) -> tuple[str, str]:
    """The prefix (`hf-hub`, `local-dir`, or none for a name in timm's own list), and what follows it."""
    prefix, colon, rest = name.partition(":")
    return (prefix.lower().replace("_", "-"), rest) if colon else ("", name)


def timm_folder(name: str) -> str | None:
    prefix, rest = split_timm_name(name)
    return rest if prefix == "local-dir" else None


def folder_files(source: ModelSource) -> list[Path]:
    """The files that loading may read from a model's folder. Its code is at the top, even with a subfolder."""
    assert source.path is not None
    suffixes = (".json", ".py", *(() if source.random or source.checkpoint else CHECKPOINTS[source.kind]))
    inner = (file for file in (source.path / subfolder_of(source)).iterdir() if file.suffix in suffixes)
    return sorted({*inner, *source.path.glob("*.py")})


def asset_files(folder: Path) -> dict[str, Path]:
    found = (file for pattern in ASSET_PATTERNS for file in sorted(folder.glob(pattern)) if file.is_file())
    return {file.relative_to(folder).as_posix(): file for file in found}
