"""Follow a dump that this process is writing."""

import os
from collections.abc import Hashable

import numpy as np

from tfdbg_triage.dump import tensors
from tfdbg_triage.dump.executions import scan_executions
from tfdbg_triage.dump.files import TRACES_SUFFIX
from tfdbg_triage.dump.records import read_blocks
from tfdbg_triage.dump.storage import File
from tfdbg_triage.dump.traces import decode_traces


class Tail:
    """Of a FULL_HEALTH dump, which must have been flushed."""

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
        self.executions_read = self._traces_read = 0

    def new_faults(self) -> set[Hashable]:
        """Since it was last asked: each op that gave a NaN or Inf, and which."""
        found: set[Hashable] = set()
        for block in read_blocks(self._file(TRACES_SUFFIX), self._traces_read):
            self._traces_read = block.end
            if len(block.starts):
                traces = decode_traces(block, {})
                kinds = tensors.kinds_of(traces.summaries)
                bad = np.flatnonzero(kinds)
                found.update(zip(traces.tensor_ids[bad].tolist(), kinds[bad].tolist(), strict=True))
        file = self._file("execution")
        scan = scan_executions(file, self.executions_read, file.size, tensors.Mode.FULL_HEALTH)
        self.executions_read = scan.end
        sites = (scan.sites[scan.site_rows[row]] for row in scan.bad_rows.tolist())
        return found.union(zip(sites, scan.bad_kinds.tolist(), strict=True))

    def _file(self, suffix: str) -> File:
        path = f"{self._prefix}.{suffix}"
        return File(path, os.path.getsize(path))
