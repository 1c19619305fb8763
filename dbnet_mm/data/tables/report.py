"""Everything that preparing a dataset found, changed or left out."""

from dataclasses import dataclass, field

_EXAMPLES = 5


@dataclass
class Report:
    facts: list[str] = field(default_factory=list)
    cases: dict[str, list[str]] = field(default_factory=dict)

    def add(self, kind: str, names: list[str]) -> None:
        if names:
            self.cases.setdefault(kind, []).extend(names)

    def text(self, examples: int | None = None) -> str:
        lines = list(self.facts)
        for kind, names in self.cases.items():
            lines.append(f"{kind}: {len(names):,}")
            lines += [f"    {name}" for name in names[:examples]]
            if examples is not None and len(names) > examples:
                lines.append(f"    and {len(names) - examples:,} more")
        return "\n".join(lines)

    def summary(self) -> str:
        return self.text(_EXAMPLES)
