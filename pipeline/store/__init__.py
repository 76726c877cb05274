"""The store: its layout, its objects and its journals.

Create-if-absent is a hard link of a synced file on local disk, `If-None-Match: *` on S3, and
`ifGenerationMatch=0` on Google Cloud Storage. On Azure, adlfs doesn't wait for a copy to end, so files are
published by reading and writing them.
"""
