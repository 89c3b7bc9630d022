"""Bytes on a disk or an object store: stores, ranges, checksums, stages, leases and retries."""
