"""What each layer of a model keeps, read from its config as the model itself reads it."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from kvtide.errors import InputError
from kvtide.layout import architectures
from kvtide.layout.groups import Dtype, Group, State

if TYPE_CHECKING:
    from transformers import PretrainedConfig

_STATE_TYPES = ("linear_attention", "conv", "hybrid")
_EMPTY_TYPES = ("mlp", "moe")


class Layers:
    """The layers of a text model. Creating it refuses a model that is known to be sized wrongly by its config."""

    def __init__(self, config: PretrainedConfig) -> None:
        self.text: Any = config.get_text_config(decoder=True)
        self.name: str = self.text.model_type
        classes = config.architectures or []
        if config.is_encoder_decoder or getattr(self.text, "add_cross_attention", False):
            raise self.refusal("it attends to an encoder's output")
        if self.name not in architectures.KNOWN:
            raise self.refusal("it is not among the architectures checked against their real cache (docs/models.md)")
        if getattr(config, "auto_map", None) and not all(map(_in_transformers, classes)):
            raise self.refusal(f"{classes[0]} is the model's own code, which may keep something else")
        if getattr(self.text, "use_bidirectional_attention", None) in (True, "all"):
            raise self.refusal("its attention is bidirectional, so a token's KV depends on the tokens after it")
        self.count = self.size(self.text, "num_hidden_layers")
        self.types = self._types()
        if len(self.types) != self.count:
            raise self.refusal(f"it has {self.count} layers and {len(self.types)} layer types")

    def refusal(self, reason: str) -> InputError:
        return InputError(f"kvtide cannot size the cache of {self.name}: {reason}. Use another model or config.")

    def size(self, config: Any, key: str) -> int:
        value = getattr(config, key, None)
        if type(value) is not int or value < 1:
            raise self.refusal(f"its {key} is {value!r}, where a whole number above 0 is needed")
        return value

    def shared(self) -> dict[int, int]:
        """For each layer that owns no KV, the layer whose KV it reads: the last of its type that owns any."""
        first_reader = self.count - (_declared(self.text, "num_kv_shared_layers") or 0)
        owners = {layer_type: i for i, layer_type in enumerate(self.types) if i < first_reader}
        if first_reader < self.count and owners.keys() != set(self.types):
            raise self.refusal("some of its layers read KV that none of them writes")
        return {i: owners[self.types[i]] for i in range(first_reader, self.count)}

    def groups(self, dtype: Dtype) -> list[Group]:
        """One group for each thing that one layer keeps. `dtype` is the one that the model computes in."""
        shared = self.shared()
        return [group for i in range(self.count) if i not in shared for group in self._layer(i, dtype)]

    def draft_count(self) -> int:
        keys = ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers")
        return next((self.size(self.text, key) for key in keys if getattr(self.text, key, None)), 0)

    def draft_groups(self, groups: list[Group]) -> list[Group]:
        """The multi-token-prediction layers, which repeat the model's own attention layer if it has just one sort."""
        layers = tuple(range(self.count, self.count + self.draft_count()))
        shapes = dict.fromkeys(replace(g, layers=layers, draft=True) for g in groups if not g.state)
        types = getattr(self.text, "mtp_layer_types", None) or getattr(self.text, "mtp_layers_block_type", None) or []
        plain = set(types) <= {"full_attention", *_EMPTY_TYPES}
        if layers and not (plain and sum(not g.indexer for g in shapes) == 1):
            raise self.refusal("its config does not tell which sort of layer its draft layers repeat")
        return list(shapes) if layers else []

    def _types(self) -> list[str]:
        if self.name == "gpt_neo":
            return ["sliding_attention" if t == "local" else "full_attention" for t in self.text.attention_layers]
        if types := _declared(self.text, "layer_types"):
            return list(types)
        return ["sliding_attention" if _declared(self.text, "sliding_window") else "full_attention"] * self.count

    def _layer(self, index: int, dtype: Dtype) -> list[Group]:
        layer_type = self.types[index]
        config = self.text.per_layer_config[index] if self.text.is_heterogeneous else self.text
        if layer_type in _EMPTY_TYPES:
            return []
        if layer_type in _STATE_TYPES and self.name in architectures.STATE:
            recurrent, conv = architectures.STATE[self.name](config)
            if min(recurrent, conv) < 0 or not recurrent + conv:
                raise self.refusal(f"its state comes to {recurrent} recurrent and {conv} conv elements a layer")
            state = Group("state", (index,), 0, 0, state=State(recurrent, conv, "fp32", dtype))
            return [state, self._attention(index, config)] if layer_type == "hybrid" else [state]
        attention = self._attention(index, config)
        match attention.kind, layer_type:
            case _, "full_attention":
                return [attention]
            case "full", "sliding_attention":
                key = "window_size" if self.name == "gpt_neo" else "sliding_window"
                return [replace(attention, kind="window", window=self.size(config, key))]
            case "full", "chunked_attention":
                return [replace(attention, kind="chunked", window=self.size(config, "attention_chunk_size"))]
            case "mla", "indexed_attention" | "deepseek_sparse_attention":
                indexer = Group("mla", (index,), 1, self.size(config, "index_head_dim"), indexer=True)
                indexer_types = _declared(self.text, "indexer_types")
                return [attention] if indexer_types and indexer_types[index] == "shared" else [attention, indexer]
        raise self.refusal(f"its layer {index} is of the type {layer_type}")

    def _attention(self, index: int, config: Any) -> Group:
        if self.name in architectures.MLA:
            return Group("mla", (index,), 1, self.size(config, "kv_lora_rank") + self.size(config, "qk_rope_head_dim"))
        heads = self.size(config, "num_attention_heads")
        grouped = _declared(config, "num_key_value_heads") is not None
        if self.name == "falcon" and config.new_decoder_architecture:
            kv_heads = self.size(config, "num_kv_heads")
        elif self.name == "dbrx":
            kv_heads = self.size(config.attn_config, "kv_n_heads")
        elif _declared(config, "multi_query"):
            kv_heads = 1
        else:
            kv_heads = self.size(config, "num_key_value_heads") if grouped else heads
        if heads % kv_heads:
            raise self.refusal(f"its {heads} attention heads do not divide among {kv_heads} KV heads")
        # Models from after grouped attention read head_dim even if their config class does not declare it.
        if _declared(config, "head_dim") is not None or (grouped and getattr(config, "head_dim", None) is not None):
            return Group("full", (index,), kv_heads, self.size(config, "head_dim"))
        hidden_size = self.size(config, "hidden_size")
        if hidden_size < heads:
            raise self.refusal(f"its hidden_size of {hidden_size} is less than its {heads} attention heads")
        return Group("full", (index,), kv_heads, hidden_size // heads)


def _in_transformers(class_name: str) -> bool:
    """Whether transformers has this class. It adds underscores to some: Kimi_K25ForConditionalGeneration."""
    import transformers

    return class_name.replace("_", "") in {name.replace("_", "") for name in vars(transformers)["__all__"]}


def _declared(config: Any, key: str) -> Any:
    """A setting that the config's class knows, or None. Converted checkpoints carry others that the model ignores."""
    return getattr(config, key, None) if hasattr(type(config), key) or key in config.attribute_map else None
