"""How a scenario ends."""

Figures = dict[str, float]


class BrokenPromise(Exception):
    """A scenario failed a check. The message includes its figures."""


def describe(figures: Figures) -> str:
    return "\n".join(f"  {name:48}{round(value, 3):g}" for name, value in figures.items())


def judge(figures: Figures, promises: dict[str, bool]) -> Figures:
    if broken := [promise for promise, kept in promises.items() if not kept]:
        raise BrokenPromise(f"Broken: {'; '.join(broken)}.\n{describe(figures)}")
    return figures
