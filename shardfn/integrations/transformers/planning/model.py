"""A causal language model, known from its config alone."""

import codecs
import copy
import json
import re
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

from shardfn.errors import ShardingError, suggest

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_WHAT_WOULD_DO = "give a folder with a model's config.json, or a name on the Hugging Face Hub"


def first_sentence(error: BaseException) -> str:
    """The start of an error's message, on one line and without its full stop."""
    words = " ".join(str(error).split())
    return re.split(r"\.(?: |$)", words)[0][:200] or type(error).__name__


def _settings_in(file: Path) -> dict[str, Any]:
    """`json` tells UTF-8, UTF-16 and UTF-32 apart, with or without a byte order mark."""
    try:
        settings = json.loads(file.read_bytes())
    except FileNotFoundError:
        raise ShardingError(f"{str(file.parent)!r} has no config.json: {_WHAT_WOULD_DO}.") from None
    except OSError as error:
        raise ShardingError(f"{str(file)!r} can't be read ({error.strerror}): {_WHAT_WOULD_DO}.") from None
    except (ValueError, RecursionError) as error:
        raise ShardingError(f"{str(file)!r} is not JSON ({error}): mend it, or copy it from the model again.") from None
    kind = settings.get("model_type") if isinstance(settings, dict) else None
    if not isinstance(kind, str):
        raise ShardingError(f'{str(file)!r} names no kind of model: give it an entry such as "model_type": "llama".')
    if kind not in transformers.CONFIG_MAPPING:
        nearest = suggest(kind, transformers.CONFIG_MAPPING.keys()).strip(" ?").replace("Did", "did")
        raise ShardingError(
            f"{str(file)!r} has the model_type {kind!r}, which transformers {transformers.__version__} lacks: "
            f"name one of its own, or upgrade it{f' ({nearest}?)' if nearest else ''}."
        )
    return settings


def _is_plain_utf8(data: bytes) -> bool:
    """Whether `transformers` itself can read the file."""
    return not data.startswith(codecs.BOM_UTF8) and json.detect_encoding(data) == "utf-8"


def _local(path: Path) -> tuple[Any, str]:
    """The config in a file, and an expression that reads it."""
    settings = _settings_in(path)
    try:
        if _is_plain_utf8(path.read_bytes()):
            source = str(path.parent if path.name == "config.json" else path)
            config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
            return config, f"AutoConfig.from_pretrained({source!r})"
        expression = f"AutoConfig.for_model(**json.loads(Path({str(path)!r}).read_bytes()))"
        return transformers.AutoConfig.for_model(**settings), expression
    except Exception as error:  # a config's own checks raise errors of many classes
        raise ShardingError(f"transformers refuses {str(path)!r} ({first_sentence(error)}): mend that entry.") from None


def _published(name: str) -> tuple[Any, str]:
    if not _HUB_NAME.fullmatch(name):
        raise ShardingError(f"there is no folder {name!r}: {_WHAT_WOULD_DO}.")
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # the Hub's client raises errors of many classes
        raise ShardingError(
            f"{name!r} is no folder, and the Hub gave no config for it ({first_sentence(error)}): {_WHAT_WOULD_DO}."
        ) from None
    return config, f"AutoConfig.from_pretrained({name!r})"


def _exists(path: Path) -> bool:
    try:
        return path.exists()
    except OSError:  # such as a name that is too long
        return False


def _is_causal(config: Any) -> bool:
    """Whether no token sees a later one. `transformers` also lists as causal the models that can be, or only generate.

    It has no one word for that, and a meta model has no values to show it, so these are the switches of its configs.
    """
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or config.is_encoder_decoder:
        return False
    match config.model_type:
        case "cpmant":
            return False
        case "xlm":
            return bool(config.causal)
        case "xlnet":
            return config.attn_type == "uni"
    text = config.get_text_config()
    if not getattr(text, "is_causal", True) or getattr(text, "use_bidirectional_attention", None) in (True, "all"):
        return False
    is_encoder = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING or config.model_type == "bert-generation"
    return not is_encoder or getattr(config, "is_decoder", False)


class Model:
    """`name` is a folder, a config's file, or a name on the Hub."""

    def __init__(self, name: str) -> None:
        self.name, path = name, Path(name).expanduser()
        self.folder: Path | None = None
        """Where its files are, unless that is the Hub."""
        if name and _exists(path):
            file = path / "config.json" if path.is_dir() else path
            self.folder = file.parent
            self.config, self.config_expression = _local(file)
        else:
            self.config, self.config_expression = _published(name)
        if not _is_causal(self.config):
            raise ShardingError(
                f"{name!r} is a {self.config.model_type} model, and plan is for causal language models, "
                "in which no token sees a later one: "
                "write its step yourself, and pass that to shardfn.search_meshes."
            )
        self.text = self.config.get_text_config()
        """The config that has the language model's sizes."""
        self.layers = getattr(self.text, "num_hidden_layers", None) or 0
        if self.layers < 1:
            raise ShardingError(f"the config of {name!r} has no layers: give it a positive num_hidden_layers.")
        self.whole = self.build(self.layers)

    def build(self, layers: int, dtype: torch.dtype = torch.float32) -> Any:
        """On the meta device, with only its first `layers`."""
        config = copy.deepcopy(self.config)
        text = config.get_text_config()
        try:
            if layers != self.layers:
                for key, value in list(vars(text).items()):
                    if "layer" in key and isinstance(value, list) and len(value) == self.layers:
                        setattr(text, key, value[:layers])
                text.num_hidden_layers = layers
            with torch.device("meta"):
                return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
        except Exception as error:  # wrong sizes fail anywhere in a model's code
            raise ShardingError(
                f"transformers can't build {self.name!r} ({first_sentence(error)}): mend the sizes in its config."
            ) from None

    def sample_depths(self) -> tuple[int, int] | None:
        """Two depths that differ by one period of the layers' pattern, or `None` if no two are shallow enough."""
        stacks = (m for m in self.whole.modules() if isinstance(m, nn.ModuleList) and len(m) == self.layers)
        if (stack := max(stacks, key=lambda m: sum(p.numel() for p in m.parameters()), default=None)) is None:
            return None
        kinds = getattr(self.text, "layer_types", None) or [None] * self.layers
        layers = [(kind, [weight.shape for weight in layer.parameters()]) for kind, layer in zip(kinds, stack)]
        for depth in range(2, self.layers):
            for period in range(1, depth // 2 + 1):
                repeating = layers[depth - 2 * period :]
                if repeating[period:] == repeating[:-period]:
                    return depth - period, depth
        return None

    @property
    def most_tokens(self) -> int | None:
        """The length of its table of positions, if it has one."""
        most, words = getattr(self.text, "max_position_embeddings", None), self.whole.get_input_embeddings()
        tables = (m for m in self.whole.modules() if isinstance(m, nn.Embedding) and m is not words)
        # Some tables begin with two rows that no position uses.
        return most if most and any(0 <= table.num_embeddings - most <= 2 for table in tables) else None
