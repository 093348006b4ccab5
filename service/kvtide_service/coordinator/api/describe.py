"""The answer to Describe, and the versions of a model as Status lists them too."""

from kvtide.core.coordinator.served_model import ServedModel
from kvtide_proto.v1 import coordinator_pb2 as pb
from kvtide_service.coordinator.api.validation import salt_in_keys, short_identity, tokenizer_of
from kvtide_service.coordinator.runtime import Runtime


def description_of(runtime: Runtime, model: ServedModel, tenant: str) -> pb.Description:
    rules, largest, version = runtime.rules_of(model), model.ranks.largest, model.version
    description = pb.Description(
        model=runtime.model_path or model.name,
        vocab_size=model.footprint.layout.vocab_size,
        max_seq_len=rules.max_seq_len,
        max_request_tokens=min(rules.max_seq_len, largest.max_tokens) if largest else rules.max_seq_len,
        eos_tokens=rules.hosted.eos_tokens if rules.hosted else (),
        block_size=model.footprint.block_size,
        tokenizer_source=version.tokenizer_source if version else runtime.model_path,
        engine=version.engine if version else "",
        served_name=model.name,
        hosted=runtime.settings.hosts_engine,
        tenant=tenant if runtime.settings.tokens_file else "",
        versions=versions_of(model),
    )
    if runtime.state == "serving" and (rules.hosted or not description.hosted):
        description.tokenizer = rules.tokenizer_identity()
        if not rules.hosted:
            description.engines.extend(sorted({rank.address for rank in model.ranks.all.values()}))
            description.cache_salt = salt_in_keys(runtime.core, tenant, "")
    return description


def versions_of(model: ServedModel) -> list[pb.Version]:
    return [
        pb.Version(
            weights=short_identity(version.model_key),
            tokenizer=tokenizer_of(version),
            tokenizer_source=version.tokenizer_source,
            engine=version.engine,
            max_seq_len=version.paging.max_seq_len,
            max_request_tokens=max((rank.max_tokens for rank in ranks), default=0),
            block_size=version.paging.block_size,
            bytes_per_token=version.paging.layout().bytes_per_token,
            ranks=[rank.index for rank in ranks],
            engines=sorted({rank.address for rank in ranks}),
        )
        for version, ranks in model.versions.items()
    ]
