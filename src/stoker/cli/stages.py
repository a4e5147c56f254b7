"""Work in progress: a live line for each subject on a terminal, plain lines anywhere else."""

import sys
import time
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from stoker.cli.output import note, plain, size
from stoker.spec.progress import Step

if TYPE_CHECKING:
    from rich.progress import TaskID


class Stages:
    """Shows each subject's current step, as one line when it begins and at each tenth."""

    def __init__(self) -> None:
        self._shown: dict[str, tuple[str, int]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: object) -> None:
        pass

    def show(self, subject: str, step: Step) -> None:
        mark = (step.text, 10 * (step.done or 0) // step.total if step.total else 0)
        if self._shown.get(subject) != mark:
            self._shown[subject] = mark
            amount = _amount(step)
            self.note(f"{subject}: {step.text}" + (f" ({amount})" if amount else ""))

    def end(self, subject: str, *, failed: bool = False) -> None:
        """The subject has no step in progress any more."""
        self.forget(subject)

    def forget(self, subject: str) -> None:
        """Like `end`, for a caller who says the outcome itself."""
        self._shown.pop(subject, None)

    def note(self, text: str, *, colour: str | None = None) -> None:
        """A line that stays."""
        note(text, colour=colour)


@dataclass
class _Line:
    task: "TaskID"
    text: str
    began: float


class _LiveStages(Stages):
    """A spinner, or a bar where the amount is known. A finished step leaves its time."""

    def __init__(self) -> None:
        from rich import progress
        from rich.console import Console
        from rich.table import Column

        self._lines: dict[str, _Line] = {}
        self._progress = progress.Progress(
            progress.SpinnerColumn(),
            progress.TextColumn("{task.description}", markup=False, table_column=Column()),
            progress.BarColumn(bar_width=20),
            progress.TextColumn("{task.fields[amount]}"),
            progress.TimeElapsedColumn(),
            console=Console(stderr=True),
            transient=True,
            refresh_per_second=5,
            redirect_stdout=False,
        )

    def __enter__(self) -> Self:
        self._progress.start()
        return self

    def __exit__(self, *failure: object) -> None:
        self._progress.stop()

    def show(self, subject: str, step: Step) -> None:
        if subject in self._lines and self._lines[subject].text != step.text:
            self.end(subject)
        if subject not in self._lines:
            task = self._progress.add_task(plain(f"{subject}: {step.text}"), total=None, amount="")
            self._lines[subject] = _Line(task, step.text, time.monotonic())
        self._progress.update(
            self._lines[subject].task, completed=step.done, total=step.total, amount=_amount(step)
        )

    def end(self, subject: str, *, failed: bool = False) -> None:
        if line := self._lines.get(subject):
            self.forget(subject)
            took = time.monotonic() - line.began
            self.note(f"{'✗' if failed else '✓'} {subject}: {line.text} ({took:.0f} s)")

    def forget(self, subject: str) -> None:
        if line := self._lines.pop(subject, None):
            self._progress.remove_task(line.task)

    def note(self, text: str, *, colour: str | None = None) -> None:
        from rich.text import Text

        self._progress.console.print(Text(plain(text), style=colour or ""), soft_wrap=True)


def open_stages() -> Stages:
    return _LiveStages() if sys.stderr.isatty() else Stages()


def _amount(step: Step) -> str:
    if step.done is None or not step.total:
        return ""
    # Steps count bytes or a handful of things, and do not say which.
    if step.total < 10_000:
        return f"{step.done} of {step.total}"
    return f"{size(step.done)} of {size(step.total)}"
