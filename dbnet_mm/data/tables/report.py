"""Everything that preparing a dataset found, changed or left out."""

from dataclasses import dataclass, field

from dbnet_mm.utils.progress import printable

_EXAMPLES = 5


@dataclass
class Report:
    facts: list[str] = field(default_factory=list)
    cases: dict[str, list[str]] = field(default_factory=dict)

    def add(self, kind: str, names: list[str]) -> None:
        if names:
            self.cases.setdefault(kind, []).extend(names)

    def count(self, kind: str, number: int) -> None:
        """For cases that are too ordinary to name one by one."""
        if number:
            self.facts.append(f"{kind}: {number:,}")

    def text(self, examples: int | None = None) -> str:
        lines = list(self.facts)
        for kind, names in self.cases.items():
            lines.append(f"{kind}: {len(names):,}")
            lines += [f"    {name}" for name in map(printable, names[:examples])]
            if examples is not None and len(names) > examples:
                lines.append(f"    and {len(names) - examples:,} more")
        return "\n".join(lines)

    def summary(self) -> str:
        return self.text(_EXAMPLES)
