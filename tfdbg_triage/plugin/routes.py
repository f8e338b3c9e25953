"""The tab's routes. It shows the report in a frame, with the scripts served apart for the CSP."""

import threading
from html import escape
from typing import Any

from tensorboard.backend.http_util import Respond
from tensorboard.plugins.base_plugin import FrontendMetadata, TBPlugin
from werkzeug.wrappers import Request

from tfdbg_triage.errors import TriageError

_ENTRY = """
export function render() {
  const frame = document.createElement("iframe");
  frame.title = "tfdbg-triage report";
  frame.style.cssText = "position: fixed; inset: 0; width: 100%; height: 100%; border: 0";
  frame.src = "report.html";
  document.body.append("Reading the dump...", frame);
}
"""
_MESSAGE = '<body style="background: Canvas; font-family: sans-serif"><p>{}</p>'


class TriagePlugin(TBPlugin):  # type: ignore[misc]
    plugin_name = "tfdbg_triage"

    def __init__(self, context: Any) -> None:
        self._logdir: str = context.logdir or ""
        self._lock = threading.Lock()
        self._page: tuple[object, str] = (None, "")

    def is_active(self) -> bool:
        from tfdbg_triage.dump import storage
        from tfdbg_triage.dump.files import NAME_PREFIX

        try:
            return bool(self._logdir and storage.list_files(self._logdir, NAME_PREFIX))
        except TriageError:
            return False

    def frontend_metadata(self) -> Any:
        return FrontendMetadata(es_module_path="/index.js", tab_name="NaN triage")

    def get_plugin_apps(self) -> dict[str, Any]:
        scripts = dict.fromkeys(
            ["/index.js", "/plotly.js", "/report.js"], Request.application(self._script)
        )
        return {**scripts, "/report.html": Request.application(self._report)}

    def _script(self, request: Request) -> Any:
        from tfdbg_triage.views.html import script

        name = request.path.rpartition("/")[2]
        return Respond(request, _ENTRY if name == "index.js" else script(name), "text/javascript")

    def _report(self, request: Request) -> Any:
        from tfdbg_triage.api import open_run
        from tfdbg_triage.tfdbg2.location import Dump

        try:
            with self._lock:
                dump = Dump(self._logdir, request.args.get("run"))
                state = (dump.job.name, dump.size)
                if self._page[0] != state:
                    self._page = state, open_run(dump).to_html(linked_scripts=True)
                page = self._page[1]
        except TriageError as error:
            page = _MESSAGE.format(escape(str(error)))
        return Respond(request, page, "text/html")
