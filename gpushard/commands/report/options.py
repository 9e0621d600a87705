"""The flags of `report`."""

from dataclasses import dataclass

from gpushard.base import UsageError, flags
from gpushard.base.flags import SWITCH, Options, flag


@dataclass(frozen=True)
class ReportOptions(Options):
    """Where `report` writes its page."""

    heading = "Report"
    output: str = flag(
        flags.one_path("FILE.html"), "The page to write.", default="report.html", also=("-o",)
    )
    force: bool = flag(SWITCH, "Replace the file even if it is not an earlier report.")

    def __post_init__(self) -> None:
        if not self.output.lower().endswith((".html", ".htm")):
            raise UsageError(f"A report is an HTML page, so {self.output} must end with .html.")
