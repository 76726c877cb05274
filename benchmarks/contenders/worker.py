"""The `inferlog` command, with the clock started after its imports, as for every peer."""

import importlib
import sys

from benchmarks.contenders.job import start_clock
from inferlog.pipeline.cli.main import main

if __name__ == "__main__":
    importlib.import_module("inferlog.pipeline.worker.run")
    if any(argument.startswith("s3://") for argument in sys.argv):
        importlib.import_module("s3fs")
    start_clock()
    main()
