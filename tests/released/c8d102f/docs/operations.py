import zlib

SHARDS = ["postgresql://app@db0/agents", "postgresql://app@db1/agents"]


def url_for(thread_id: str) -> str:
    return SHARDS[zlib.crc32(thread_id.encode()) % len(SHARDS)]


assert url_for("order-17") in SHARDS
