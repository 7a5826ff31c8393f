"""Prints Markdown tables row by row, so that a long benchmark shows its results as they arrive."""


def print_header(*column_names: str) -> None:
    """Print a table's header row and the separator row below it."""
    print_row(*column_names)
    print_row(*["---"] * len(column_names))


def print_row(*values: str) -> None:
    """Print one table row, and flush stdout."""
    print(f"| {' | '.join(values)} |", flush=True)
