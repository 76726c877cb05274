"""Snapshots name their store, so each stored version is read at the address where it was written."""

import json

from tests.e2e.harness import Rig


def uploaded(folder, s3, scratch):
    rig = Rig("127.0.0.1:1", scratch)
    rig.store, rig.fs = f"s3://stored/{folder.name}", s3.fs
    rig.settings["storage"] = {"endpoint_url": s3.endpoint}
    s3.fs.call_s3("create_bucket", Bucket="stored")
    files = (path for path in folder.rglob("*") if path.is_file())
    s3.fs.pipe({f"{rig.store}/{path.relative_to(folder)}": path.read_bytes() for path in files})
    return rig


def cat(rig, folder):
    return [json.loads(line) for line in rig.cli("cat", f"{rig.store}/{folder}").stdout.splitlines()]
