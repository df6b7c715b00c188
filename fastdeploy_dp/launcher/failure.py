"""Why a start, or a step of a command, has failed."""

from msgspec import Struct

from fastdeploy_dp.ipc.control import Failed


class FailureReport(Struct, frozen=True):
    summary: str  # one line
    log_tail: str = ""  # empty, or lines that each begin with a newline
    exit_code: int = 1

    @staticmethod
    def of(failed: Failed, prefix: str = "") -> "FailureReport":
        summary, newline, rest = failed.message.partition("\n")
        return FailureReport(prefix + summary, newline + rest, failed.exit_code)

    def followed_by(self, consequence: str) -> "FailureReport":
        return FailureReport(f"{self.summary}; {consequence}", self.log_tail)

    def message(self) -> Failed:
        return Failed(self.summary + self.log_tail, self.exit_code)
