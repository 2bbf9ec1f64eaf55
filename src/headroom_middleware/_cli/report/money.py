"""Dollars, as the report shows them."""


def money(amount: float) -> str:
    """Cents, unless they would hide a small amount."""
    digits = 4 if 0.00005 <= abs(amount) < 0.01 else 2
    return f"{'-' if round(amount, digits) < 0 else ''}${abs(amount):,.{digits}f}"
