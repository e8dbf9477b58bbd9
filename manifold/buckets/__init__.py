"""S3 and R2, as far as backups and ingest need them. It knows no store."""

from manifold.buckets.bucket import Bucket, Listed

__all__ = ["Bucket", "Listed"]
