"""Draws what stands out in some tensors' statistics."""

from collections.abc import Sequence

from dltensor.analysis.findings import Finding
from dltensor.model.info import index_text
from dltensor.model.units import abbreviate
from dltensor_cli.render.folding import fold, shortened
from dltensor_cli.terminal.screen import Screen

_MOST_OF_A_KIND = 5
_KINDS = {
    "nan": ("NaN", "bold red"),
    "inf": ("inf", "bold red"),
    "outlier": ("outliers", "yellow"),
    "constant": ("one value", "yellow"),
}


def draw_findings(
    screen: Screen, findings: Sequence[Finding], show_all: bool, with_names: bool = True
) -> None:
    for kind, (words, style) in _KINDS.items():
        alike = [found for found in findings if found.kind == kind]
        folds = fold((found.name, found[2:]) for found in alike)
        shown = folds if show_all else folds[:_MOST_OF_A_KIND]
        for label, members in shown:
            found = alike[members[0]]
            is_one = kind == "outlier" or found.message.startswith("1 ")
            at = f"{'at' if is_one else 'from'} {index_text(found.first_index or ())}"
            name = f'  "{shortened(label)}"' if with_names else ""
            place = " ".join(filter(None, (name, at if found.first_index else "")))
            screen.line((place and f"{place}: ", "bold"), (found.message, style))
        if rest := [label for label, _ in folds[len(shown) :]]:
            screen.line((f"  {words} also in {abbreviate(rest, 1)}; --all shows them", "dim"))
