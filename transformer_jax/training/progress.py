"""What the user sees while a run trains, on standard error."""

import datetime
import importlib.util
import logging
import time

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from transformer_jax.training.metrics import VALID, Row

log = logging.getLogger(__name__)

LINE_SECONDS = 15
"""Where there is no terminal or notebook's widget for a bar, a line is logged this often."""


class ProgressBar:
    def __init__(self, step: int, steps: int, is_greedy: bool = False) -> None:
        self._note = " (greedy decoding)" if is_greedy else ""
        console = Console(stderr=True)
        has_widgets = console.is_jupyter and importlib.util.find_spec("ipywidgets") is not None
        self._live = has_widgets if console.is_jupyter else console.is_terminal
        columns = BarColumn(bar_width=20), MofNCompleteColumn(), TextColumn("{task.description}")
        self._bar = Progress(
            *columns, console=console, disable=not self._live, refresh_per_second=2
        )
        self._task = self._bar.add_task("compiling", total=steps, completed=step)
        self._steps, self._shown = steps, 0.0
        self._start: tuple[int, float] | None = None
        if self._live:
            self._bar.start()

    def advance(self, step: int, steps: int) -> None:
        self._steps = steps  # It changes while `train.minutes` is being timed.
        self._start = self._start or (step, time.monotonic())
        self._bar.update(self._task, completed=step, total=steps)

    def add(self, row: Row) -> None:
        now, step = time.monotonic(), row["step"]
        text = f"loss {row['loss']:.3f}, {row['tokens_per_second']:,.0f} tokens/s"
        if "utilisation" in row:
            text += f", {row['utilisation']:.0%} of peak"
        if self._start and step > self._start[0]:
            left = (self._steps - step) * (now - self._start[1]) / (step - self._start[0])
            text += f", {datetime.timedelta(seconds=round(left))} left"
        self._bar.update(self._task, description=text)
        if not self._live and now - self._shown > LINE_SECONDS:
            log.info("Step %d/%d: %s", step, self._steps, text)
            self._shown = now
        if scores := [
            f"{name.removeprefix(VALID)} {value:.{4 if abs(value) < 10 else 2}f}"
            for name, value in row.items()
            if name.startswith(VALID)
        ]:
            log.info(
                "Step %d/%d: validation %s%s", step, self._steps, ", ".join(scores), self._note
            )

    def close(self) -> None:
        if self._live:
            self._bar.stop()
